import math
import random
from dataclasses import replace

import pytest

from tests.handover.invented import sample
from tuner.core.decision import Round
from tuner.core.metrics import LATENCY
from tuner.study.comparison import MIN_ROUNDS, WORTHWHILE_GAIN, judge


def judged(ratios):
    return judge([Round(1, sample(ratio), sample(1)) for ratio in ratios], LATENCY)


@pytest.mark.parametrize("outlier", [1.63, 15, 1 / 1.63, 1 / 15])
@pytest.mark.parametrize("gain", [1, 1.15])
def test_one_outlier_neither_makes_a_gain_nor_hides_one(gain, outlier):
    found = judged([gain * n for n in (1.01, 0.97, 1.05, 0.99, outlier, 0.95, 1.02, 1.0, 1.01)])
    assert (found.is_faster, found.rules_out(WORTHWHILE_GAIN)) == (gain > 1, gain == 1)
    assert (found.outliers, found.speedup.ratio) == ([4], pytest.approx(gain, rel=0.01))


def test_rounds_that_leave_a_gain_open_rule_nothing_out():
    found = judged([1.5, 0.95, 1.4, 1.0, 1.3])
    assert not found.is_faster and not found.rules_out(WORTHWHILE_GAIN)


def test_too_few_rounds_show_no_interval_and_not_their_best_ratio():
    speedup = judged([4, 1.01]).speedup
    assert (speedup.ratio, speedup.low) == (1, None)


def test_a_stall_in_the_first_three_rounds_calls_for_a_fourth():
    assert judged([6.7, 2.67, 2.7]).needs_more
    fourth = judged([6.7, 2.67, 2.7, 2.64])
    assert (fourth.needs_more, fourth.speedup.ratio) == (False, pytest.approx(2.67, rel=0.01))


def test_a_stopped_baseline_gives_a_least_gain():
    found = judge([Round(1, None, sample(1), stopped_after=10)] * 3, LATENCY)
    assert found.is_faster and (found.speedup.ratio, found.speedup.high) == (
        pytest.approx(10),
        None,
    )


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.03, 0.12])
def test_looking_after_every_round_seldom_gives_a_false_gain(noise):
    draws, wins, runs = random.Random(1), 0, 200
    for _ in range(runs):
        stalls = (draws.choice([1.6, 1 / 1.6]) if draws.random() < 0.1 else 1 for _ in range(10))
        ratios = [stall * math.exp(draws.gauss(0, noise)) for stall in stalls]
        wins += any(judged(ratios[:count]).is_faster for count in range(MIN_ROUNDS, 11))
    assert wins / runs <= 0.015


def test_a_rerun_needs_more_proof_than_a_first_run():
    rounds = [Round(1, sample(ratio), sample(1)) for ratio in (1.14, 1.2, 1.08, 1.16, 1.1, 1.13)]
    assert judge(rounds, LATENCY).is_faster
    assert not judge([*rounds[:-1], replace(rounds[-1], attempt=4)], LATENCY).is_faster
