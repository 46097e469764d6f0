"""The same command, then and now. `simulated.db` is what the release of format 1 made of it."""

import shutil
from pathlib import Path

import pytest

import tuner
from benchmarks.gpu.virtual import Scenario, simulated
from tests.support.real import cli_json

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parent / "format-1" / "simulated.db"
NAME = "llama3.1-8b-605ddb1c"
SCENARIO = Scenario("8xh100", "0.32.15", "llama3.1:8b", ("q4_K_M",), 200, 32)


def tune(trials=4, **options):
    with simulated(SCENARIO):
        call = {"model": SCENARIO.model, "prompt": SCENARIO.prompt, "answer_tokens": 32}
        return tuner.tune(**call, pull=False, keep_text=True, trials=trials, **options)


@pytest.mark.parametrize("named", [False, True])
def test_a_run_leaves_a_released_study_whole_and_begins_a_new_one(named):
    shutil.copy(RELEASED, "studies.db")
    before = cli_json("show", NAME)
    result = tune(study=NAME if named else None)
    kept = f"{NAME}-format-1" if named else NAME
    assert (result.study == NAME) is named
    assert cli_json("show", kept) == before | {"study": kept}
    assert result.trials[0].seconds != before["trials"][0]["seconds"]


@pytest.mark.parametrize("names", [("Перевод", "要約"), ("My run", "my-run"), ("🚀", "🐢")])
def test_each_study_keeps_a_folder_of_its_own(names):
    folders = [tune(trials=1, study=name).out for name in names * 2]
    assert folders[0] != folders[1]
    assert folders[:2] == folders[2:]
