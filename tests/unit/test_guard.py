import math

import pytest

from tests.support.made import BASELINE
from tuner.core.outcome import Drift, Status, TrialFailed
from tuner.core.progress import Progress
from tuner.quality.drift import divergence
from tuner.quality.guard import Guard
from tuner.study.eligibility import rule_on_config
from tuner.study.evidence import Evidence, Limits


class Meter:
    def __init__(self, drifts):
        self.drifts, self.asked = drifts, []

    def prepare(self, positions):
        if self.drifts is None:
            raise TrialFailed(Status.OUT_OF_MEMORY, "it doesn't fit")

    def measure(self, config, positions):
        self.asked.append((config["quantization"], positions))
        mean = self.drifts[config["quantization"]]
        return Drift([0, 2 * mean] * (positions // 2), 1.0, exhausted=positions >= 256)


def at(quantization, **more):
    return BASELINE | {"quantization": quantization} | more


def guard(meter, own="f16", limits=None, **options):
    evidence = Evidence(at(own), limits or Limits(), **options)
    return Guard(evidence, lambda: None, [at("f16")], lambda _: meter, Progress())


def test_divergence_pools_the_tokens_that_only_one_side_lists():
    reference, candidate = {b"a": 0.5, b"b": 0.3}, {b"a": 0.25, b"c": 0.6}
    assert divergence(reference, reference) == pytest.approx(0)
    assert divergence(reference, candidate) == pytest.approx(
        0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)
    )


def test_ending_where_the_reference_surely_goes_on_is_drift():
    assert divergence({b"a": 0.99}, {}) > 0.5


def test_each_lossy_combination_is_measured_once_and_the_winner_again():
    watching = guard(meter := Meter({"q8_0": 0.002}))
    assert watching.examine(at("f16", num_batch=64))
    assert watching.examine(at("q8_0"))
    assert watching.examine(at("q8_0", num_batch=64))
    assert meter.asked == [("q8_0", 32)]
    assert watching.examine(at("q8_0", num_batch=64), exactly=True)
    assert len(meter.asked) == 2


@pytest.mark.parametrize(("drift", "admitted"), [(0.0095, True), (0.0105, False)])
def test_near_the_limit_it_takes_more_positions(drift, admitted):
    assert guard(meter := Meter({"q8_0": drift})).examine(at("q8_0")) is admitted
    assert [positions for _, positions in meter.asked] == [32, 64, 128, 256]


def test_the_limit_is_on_drift_beyond_the_users_own():
    drifts = {"q4_K_M": 0.045, "q8_0": 0.002, "q4_K_S": 0.05, "q2_K": 0.3}
    watching = guard(Meter(drifts), own="q4_K_M")
    assert watching.examine(at("q8_0"), exactly=True)
    assert watching.examine(at("q4_K_S"))
    assert not watching.examine(at("q2_K"))


def test_a_reference_that_does_not_load_gives_way_to_the_next():
    meters = {"f16": Meter(None), "q8_0": Meter({"q4_K_M": 0.04})}
    evidence = Evidence(at("q8_0"))
    references = [at("f16"), at("q8_0")]
    watching = Guard(
        evidence, lambda: None, references, lambda c: meters[c["quantization"]], Progress()
    )
    assert not watching.examine(at("q4_K_M"))
    assert evidence.reference == at("q8_0")


def test_without_a_measurement_lossy_changes_win_only_with_the_guard_off():
    drift_unavailable = guard(Meter({}), drift_unavailable="too old")
    assert not drift_unavailable.examine(at("q8_0"))
    assert rule_on_config(at("q8_0"), drift_unavailable.evidence).status is Status.UNGUARDED
    assert drift_unavailable.examine(at("f16", num_batch=64), exactly=True)
    assert guard(Meter({}), drift_unavailable="too old", limits=Limits(None)).examine(at("q4_K_M"))


def test_an_arbitrary_variable_counts_as_lossy():
    evidence = Evidence(BASELINE | {"env.OLLAMA_NEW_ENGINE": None})
    assert rule_on_config(BASELINE | {"env.OLLAMA_NEW_ENGINE": "1"}, evidence).pending
