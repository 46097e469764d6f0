"""A study's measurements, as the points to which a surrogate is fitted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.core.metrics import FIRST_TOKEN, Metric
from tuner.core.outcome import Sample, Status
from tuner.core.values import Config
from tuner.study.costs import Costs
from tuner.study.study import Measurement, Study

NIL = 1e-9
MAX_POINTS = 120  # A fit's time grows with the cube of this.
STALL = 1.35  # A timing is a stall if the same settings have been this many times as fast.
# These add to a point's noise, on the log scale.
_DOUBT_WHEN_BUSY, _DOUBT_OF_A_GUESS, _DOUBT_OF_A_PROBE, _DOUBT_OF_A_BOUND = 0.25, 0.2, 0.05, 0.5
_FAILED = (
    Status.CRASHED,
    Status.REFUSED,
    Status.OUT_OF_MEMORY,
    Status.STOPPED_EARLY,
    Status.TRUNCATED,
)


@dataclass(frozen=True)
class Point:
    config: Config
    when: int  # It is the measurement's place in the study.
    machine_id: str
    seed: int
    prompt: float
    answer: float
    doubt: float


def timed_points(study: Study, metric: Metric) -> list[Point]:
    """Of a long study, it keeps the latest points, and first those of the best configurations."""
    timed = [(when, each) for when, each in enumerate(study.measurements) if each.outcome.sample]
    if len(timed) > MAX_POINTS:
        best = (trial.config for trial in (study.trials[0], *study.admitted()[: MAX_POINTS // 8]))
        kept = {id(each) for config in best for each in study.measurements_of(config)[-4:]}
        kept |= {
            *{m.machine_id: id(m) for m in study.measurements_of(study.space.baseline)}.values()
        }
        timed = sorted(timed, key=lambda entry: (id(entry[1]) in kept, entry[0]))[-MAX_POINTS:]
    points = []
    for when, each in timed:
        sample = each.outcome.sample
        assert sample
        doubt = max(_doubt(sample), _stall(study, each, sample.seconds) * metric.timed)
        parts = _parts(metric, sample)
        points.append(Point(each.config, when, each.machine_id, each.seed, *parts, doubt))
    return points


def untimed(study: Study, metric: Metric) -> list[tuple[int, Measurement]]:
    """The measurements that were given up or failed, with their places."""
    found = [
        (when, each)
        for when, each in enumerate(study.measurements)
        if not each.outcome.sample
        and (each.outcome.gave_up_after or each.outcome.status in _FAILED)
    ]
    return found[-MAX_POINTS // 3 :] if metric.timed else []


def guessed_points(
    study: Study,
    metric: Metric,
    failed: Sequence[tuple[int, Measurement]],
    predicted: Sequence[tuple[float, float, float]],
) -> list[Point]:
    """Each is its predicted prompt and answer at its machine's pace, but no less than it showed."""
    short_share, own, points = Costs.of(study).short_share, study.trials[0], []
    for (when, each), (prompt, answer, pace) in zip(failed, predicted, strict=True):
        doubt = _DOUBT_OF_A_GUESS
        if (bound := each.outcome.gave_up_after) and study.only_speed_counts:
            per_second = study.cost(own, metric) / own.seconds
            scale = 1.15 * bound * per_second / (prompt + answer * short_share)
            if study.timed_trial(each.config):
                doubt = _DOUBT_OF_A_BOUND  # It has been in time before or since.
        else:
            scale = 1.3 * study.cost(own, metric) * study.pace(each.machine_id) / (prompt + answer)
        parts = prompt * max(scale, pace), answer * max(scale, pace)
        points.append(Point(each.config, when, each.machine_id, each.seed, *parts, doubt))
    return points


def _doubt(sample: Sample) -> float:
    return max(
        _DOUBT_WHEN_BUSY * sample.noisy,
        _DOUBT_OF_A_PROBE * sample.probed,
        _DOUBT_OF_A_BOUND * sample.cut_off,
    )


def _stall(study: Study, measurement: Measurement, seconds: float) -> float:
    """The doubt of a timing that is far slower than another of the same kind."""
    alike = [
        sample.seconds
        for other in study.measurements_of(measurement.config)
        if (sample := other.outcome.sample)
        and other.machine_id == measurement.machine_id
        and (other.seed == measurement.seed or not sample.drafted_tokens)
    ]
    usual = sorted(alike)[(len(alike) - 1) // 2]
    return 2 * math.log(seconds / usual) if seconds > STALL * usual else 0


def _parts(metric: Metric, sample: Sample) -> tuple[float, float]:
    """A cost, divided between the prompt and the answer."""
    prompt, answer = sample.prompt_seconds, sample.answer_seconds
    if not metric.timed:
        prompt = answer = 1
    elif sample.clients > 1:  # The queue is made of other requests' prompts and answers.
        prompt = max(sum(t.server_prompt_seconds for t in sample.timings), NIL)
        answer = sum(t.server_answer_seconds for t in sample.timings)
    elif metric is FIRST_TOKEN:
        answer *= 1000 * NIL
    scale = metric.cost([sample]) / (prompt + answer)
    return prompt * scale, answer * scale
