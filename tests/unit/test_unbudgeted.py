"""A run without a budget: cures first, an early end, and a confirmation that fits the gain."""

from dataclasses import replace

import pytest

from benchmarks.search.race import read
from benchmarks.search.replay import Replay, Tuner
from tests.support import made
from tuner.confirm.drop_changes import ChangeEvidence
from tuner.core.deadline import Deadline
from tuner.core.outcome import Status
from tuner.knobs.config import changes
from tuner.report import words
from tuner.search import enough
from tuner.study.result import result_of
from tuner.study.verdict import MIN_FAIR_TRIALS

CALL_SECONDS = 10
CURES = {"num_thread": 2, "num_batch": 256}


def faulty(**options):
    speedups = made.SPEEDUPS | {("num_thread", 2): 1.8, ("num_batch", 256): 1.7}
    landscape = made.landscape(speedups, 0.03, **options)
    space = replace(landscape.record.space, cures=CURES)
    machine = replace(landscape.record.machine, cores=2, threads=2)  # so four threads are a fault
    return replace(landscape, record=replace(landscape.record, space=space, machine=machine))


def tuned(landscape):
    tuner = Tuner(replay := Replay(landscape, 0), has_budget=False)
    tuner.search.run(None)
    tuner.conclude()
    return tuner, result_of(tuner.study), replay.now / CALL_SECONDS


def test_the_cures_come_first_and_a_large_gain_is_confirmed_in_few_calls():
    landscape = faulty()
    tuner, result, calls = tuned(landscape)
    assert changes(tuner.study.trials[1].config, made.BASELINE) == CURES
    assert all(t.config[name] for t in tuner.study.trials[1:] for name in CURES)
    assert (result.verdict, result.rounds) == ("faster", 3)
    assert landscape.seconds(result.winner.config) < 1.1 * landscape.seconds(landscape.best())
    assert calls < 15
    uncured = [result.winner.config | {name: None} for name in CURES]
    assert not enough.gain_left(tuner.study, tuner.search.priors, result.winner.config, uncured, 9)


def test_a_change_that_may_matter_is_not_dropped_on_a_guess():
    assert ChangeEvidence("num_batch", (-0.1, 0.3)).is_worth_keeping
    assert not ChangeEvidence("num_batch", (0, 0.03)).is_worth_keeping
    assert not ChangeEvidence("num_batch", (-0.1, 0.3), [0.0, 0.01]).is_worth_keeping


def test_cures_that_fail_together_are_tried_alone():
    def failing(config):
        return Status.CRASHED if config["num_batch"] == 256 else None

    tuner, result, _ = tuned(faulty(failing=failing))
    first = [changes(trial.config, made.BASELINE) for trial in tuner.study.trials[1:4]]
    assert first == [CURES, {"num_thread": 2}, {"num_batch": 256}]
    assert result.winner.config["num_thread"] == 2


def test_a_healthy_model_gets_a_fair_search_and_is_told_what_was_ruled_out():
    tuner, result, calls = tuned(made.landscape({("num_thread", 2): 0.6}))
    assert result.verdict == "no-gain"
    assert MIN_FAIR_TRIALS <= tuner.study.searched < enough.MAX_TRIALS
    assert calls < 60
    assert words.ruled_out(result).endswith("likely to gain more than 10%.")


def test_a_search_that_was_cut_short_does_not_rule_out_what_it_never_tried():
    tuner = Tuner(Replay(faulty(), 0))
    tuner.search.run(2)
    tuner.conclude()
    result = result_of(tuner.study)
    assert result.gain_left > 0.1
    assert "--trials" in words.ruled_out(result)


def test_the_same_command_starts_no_new_search_but_a_budget_does():
    tuner, _, _ = tuned(faulty())
    searched = tuner.study.searched
    tuner.search.run(None)
    assert tuner.study.searched == searched
    tuner.search.deadline = Deadline()
    tuner.search.run(searched + 3)
    assert tuner.study.searched == searched + 3


@pytest.mark.parametrize(("gain", "is_spent"), [(0.8, True), (1.2, False)])
def test_a_knob_is_dropped_once_it_has_shown_no_gain(gain, is_spent):
    choices = {"num_batch": [None, 64, 256], "flash_attention": [None, False]}
    tuner = Tuner(Replay(made.landscape({("flash_attention", False): gain}, 0.01, choices), 0))
    search = tuner.search
    assert not enough.spent_knobs(tuner.study, search.priors, made.BASELINE)
    search.run(2, hints=[{"flash_attention": False}])
    spent = enough.spent_knobs(tuner.study, search.priors, made.BASELINE)
    assert spent == ({"flash_attention"} if is_spent else set())


def test_a_placement_that_only_may_fit_counts_in_the_gain_that_is_left():
    landscape = read("simulated-pair")
    tuner = Tuner(Replay(landscape, 0), has_budget=False)
    tuner.search.run(None, seed=0)
    best, leader = landscape.best(), tuner.search.ranked()[0].config
    assert landscape.seconds(leader) > 1.5 * landscape.seconds(best)
    assert tuner.search.gain_left(leader) > words.WORTH_SEARCHING
