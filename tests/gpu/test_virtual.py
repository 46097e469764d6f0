"""Whole studies on simulated machines, under a virtual clock."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu.fitting import score
from benchmarks.gpu.virtual import Scenario, simulated
from tests import standin
from tests.support.real import cli_json
from tuner.commands.options import parse_options
from tuner.commands.tune import run
from tuner.core.progress import Progress

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
MODEL = "llama3.1:8b"


@pytest.mark.slow
def test_searches_rarely_run_out_of_memory_and_never_rule_out_the_best():
    scores = [score(name, trials=18) for name in ("8gb-context", "8gb-experts", "4xh100")]
    assert 50 * sum(s.out_of_memory for s in scores) <= sum(s.trials for s in scores)
    assert not any(s.best_ruled_out for s in scores)
    assert all(s.winner_seconds < 1.06 * s.best_seconds for s in scores)


@pytest.mark.parametrize(("agrees", "timeout"), [(True, None), (False, None), (True, "9h")])
@pytest.mark.slow
def test_a_long_study_without_a_timeout_offers_a_shorter_plan(agrees, timeout):
    class Asked(Progress):
        def ask(self, question):
            questions.append(question)
            return agrees

    questions, slow = [], Scenario("cpu", standin.NEW, MODEL, ("q4_K_M",), 3000, 32)
    with simulated(slow):
        profile = {"model": MODEL, "prompt": slow.prompt, "answer_tokens": 32, "pull": False}
        run(parse_options(**profile, space="cpu", trials=16, timeout=timeout), Asked())
    assert ["12 trials" in question for question in questions] == [True] * (not timeout)
    (listed,) = cli_json("list")["studies"]
    assert listed["trials"] == (12 if agrees and not timeout else 16)


@pytest.mark.slow
def test_the_405b_example_finds_the_spill_and_the_split():
    command = [sys.executable, "-m", "examples.405b"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    text = " ".join(printed.split())
    assert text.count("Faster: llama3.1:405b") == text.count("It survived a call") == 2
    for words in ("(before: 71)", "LLAMA_ARG_SPLIT_MODE=tensor", "nominal memory bandwidth"):
        assert words in text
