import math
import random
from itertools import pairwise

import pytest

from tests.support.made import BASELINE
from tuner.core.outcome import Drift, Status, TrialFailed
from tuner.core.progress import Progress
from tuner.quality.divergence import divergence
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
    return Guard(evidence, evidence.add, [at("f16")], lambda _: meter, Progress())


def test_a_token_that_the_candidate_lacks_gets_at_most_its_least_share():
    reference, candidate = {b"a": 0.5, b"b": 0.3}, {b"a": 0.25, b"c": 0.6, b"d": 0.1}
    assert divergence(reference, reference) == pytest.approx(0)
    assert divergence(reference, candidate) == pytest.approx(
        0.5 * math.log(0.5 / 0.25) + 0.3 * math.log(0.3 / 0.1) + 0.2 * math.log(0.2 / 0.65)
    )


@pytest.mark.parametrize("shares", [[0.9, 0.05], [0.001, 0.001], [1.0, 1.0]])
def test_lists_with_nothing_in_common_are_nonsense(shares):
    candidate = dict(zip([b"x", b"y"], shares, strict=True))
    assert Drift([divergence({b"a": 0.3, b"b": 0.2}, candidate)], 0).is_nonsense


def listed(shares):
    return dict(sorted(shares.items(), key=lambda item: -item[1])[:20])


def test_moving_probability_away_from_the_favourite_never_lowers_the_drift():
    draws = random.Random(0)
    for _ in range(300):
        size, spread = draws.choice([5, 22, 40, 200]), draws.choice([0.3, 1, 2, 5])
        weights = [math.exp(draws.gauss(0, spread)) for _ in range(size)]
        reference = {b"%d" % n: weight / sum(weights) for n, weight in enumerate(weights)}
        favourite, *others = sorted(reference, key=lambda token: -reference[token])
        candidate, drifts = dict(reference), []
        for _ in range(30):
            drifts.append(divergence(listed(reference), listed(candidate)))
            moved = candidate[favourite] * draws.choice([0.001, 0.05, 0.5])
            takers = draws.sample(others, draws.choice([1, 3, len(others)]))
            candidate[favourite] -= moved
            for token in takers:
                candidate[token] += moved / len(takers)
        assert all(later >= earlier - 1e-9 for earlier, later in pairwise(drifts))
        assert drifts[-1] > drifts[0]


def test_ending_where_the_reference_surely_goes_on_is_drift():
    assert divergence({b"a": 0.99}, {}) > 0.5
    assert divergence({b"a": 0.4}, {}) > 0.1
    assert divergence({b"a": 0.45, b"": 0.44}, {}) < 0.001
    sure = {b"a": 0.9, b"b": 0.08, b"": 0.01}
    assert divergence(sure, {}) > divergence(sure, {b"a": 0.1, b"b": 0.45, b"": 0.44})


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
        evidence, evidence.add, references, lambda c: meters[c["quantization"]], Progress()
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


class CrashingMeter(Meter):
    def measure(self, config, positions):
        if config["num_batch"] and positions > self.drifts["survives"]:
            raise TrialFailed(Status.CRASHED, "the runner died")
        return super().measure(config, positions)


@pytest.mark.parametrize(("quantization", "survives"), [("f16", 0), ("q8_0", 0), ("q8_0", 32)])
def test_a_crash_while_its_drift_is_measured_keeps_anything_from_winning(quantization, survives):
    watching = guard(CrashingMeter({"f16": 0, "q8_0": 0.0095, "survives": survives}))
    assert watching.clears(at(quantization))
    assert not watching.clears(at(quantization, num_batch=64))


def test_a_damaged_file_of_a_more_precise_type_is_no_reference_and_cannot_win():
    meters = {"q8_0": Meter({"q8_0": 0, "q4_K_M": 0.3}), "q4_K_M": Meter({"q8_0": 0.3})}
    evidence, references = Evidence(at("q4_K_M")), [at("q8_0"), at("q4_K_M")]
    watching = Guard(
        evidence, evidence.add, references, lambda c: meters[c["quantization"]], Progress()
    )
    assert not watching.clears(at("q8_0"))
    assert evidence.reference == at("q4_K_M")


def test_no_limit_admits_nonsense():
    watching = guard(Meter({"q2_K": 3}), limits=Limits(100))
    assert not watching.examine(at("q2_K"))
    assert rule_on_config(at("q2_K"), watching.evidence).status is Status.NONSENSE
