"""The same command, then and now. `simulated.db` is what the release of format 1 made of it."""

import shutil
from pathlib import Path

import pytest

import tuner
from benchmarks.gpu.virtual import Scenario, simulated
from tests.standin.ollama import Ollama
from tests.stored.test_schema import attributes
from tuner.space import spec

pytestmark = pytest.mark.slow

RELEASED = Path(__file__).parent / "format-1" / "simulated.db"
NAME = "llama3.1-8b-605ddb1c"
SCENARIO = Scenario("8xh100", "0.32.15", "llama3.1:8b", ("q4_K_M",), 200, 32)


def tune(trials=4, **options):
    with simulated(SCENARIO):
        call = {"model": SCENARIO.model, "prompt": SCENARIO.prompt, "answer_tokens": 32}
        return tuner.tune(**call, pull=False, keep_text=True, trials=trials, **options)


def key_paths(value, path=""):
    """A key that is a configuration or a number is a value, and no part of the format."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            name = "*" if key.startswith("{") or key.isdecimal() else key
            yield f"{path}/{name}"
            yield from key_paths(item, f"{path}/{name}")


def stored_keys(database):
    return {path for name, value in attributes(database) for path in key_paths({name: value})}


def test_a_released_study_resumes_under_its_name():
    shutil.copy(RELEASED, "studies.db")
    before = tune()
    after = tune(trials=7)
    assert before.study == after.study == NAME
    assert len(before.trials) == 5 and len(after.trials) >= 8
    assert [trial.seconds for trial in after.trials[:5]] == [t.seconds for t in before.trials]


def test_a_new_study_has_the_released_keys(monkeypatch):
    """Only a confirmed gain stores them all, so fewer cards are made to be faster."""
    work = Ollama._work
    monkeypatch.setattr(
        Ollama, "_work", lambda self, *job: work(self, *job) * (1 + len(self.devices()) / 8)
    )
    result = tune()
    assert (result.study, result.verdict) == (NAME, "faster")
    now, released = stored_keys(Path("studies.db").absolute()), stored_keys(RELEASED)
    # This call's answer repeats nothing, so today's space leaves out the knob for n-grams.
    assert released - now == {"/record/space/choices/speculation"}
    # A configuration has a key for each knob.
    new_knobs = {"cache_ram", "ctx_checkpoints", "swa_full", "fit_margin", "projector_on_gpu"}
    new_knobs |= {"draft_model", "draft_depth", "draft_cutoff", "use_mmap"}
    new_knobs |= {"backend", "backend_sampling", "launch_queues"}
    prices = {"offers", "context", "drift", "sanity", "harms", "*", "drift_formula"}
    answers = {"answers", "requests", "differences", "token_limit", "cures"}
    # The released study has no repeat, and test_schema.py compares those of another.
    added = {key.rpartition("/")[2] for key in now - released if not key.startswith("/repeat")}
    assert added == {*new_knobs, "gain_left", *prices, *answers}


@pytest.mark.parametrize("space", ["default", "extends.yaml"])
def test_a_new_line_in_a_preset_renames_no_study(monkeypatch, space):
    Path("extends.yaml").write_text("extends: default")
    edited = Path("default.yaml").absolute()
    edited.write_text(spec.presets()["default"].read_text() + "main_gpu: auto\n")
    presets = spec.presets() | {"default": edited}
    monkeypatch.setattr(spec, "presets", lambda: presets)
    result = tune(trials=1, space=space)
    assert result.study == NAME
    assert "main_gpu" in result.baseline.config


@pytest.mark.parametrize("names", [("Перевод", "要約"), ("My run", "my-run"), ("🚀", "🐢")])
def test_each_study_keeps_a_folder_of_its_own(names):
    folders = [tune(trials=1, study=name).out for name in names * 2]
    assert folders[0] != folders[1]
    assert folders[:2] == folders[2:]
