"""Several models on one machine. Only their answers to a task can tell which to use."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.estimate.plan import Estimate, Question, Subject, estimate
from tuner.estimate.weights import parameters


@dataclass(frozen=True)
class Row:
    subject: Subject
    estimate: Estimate


@dataclass(frozen=True)
class Ranking:
    question: Question
    rows: list[Row]  # those that fit by size, then those that spill by speed, then the rest
    left_out: list[str]

    @property
    def installed(self) -> bool:
        return any(row.subject.installed for row in self.rows)


def rank(
    subjects: Sequence[Subject], question: Question, quantization: str | None, left_out: list[str]
) -> Ranking:
    least = question.settings.context
    too_short = [subject.label for subject in subjects if subject.longest_context < least]
    rows = [
        Row(subject, estimate(subject, quantization or subject.usual_quantization, question))
        for subject in subjects
        if subject.longest_context >= least
    ]
    return Ranking(question, sorted(rows, key=_place), [*left_out, *too_short])


def _place(row: Row) -> tuple[int, float]:
    size = parameters(row.subject.shape) if row.subject.shape else 0
    if row.estimate.fits:
        return 0, -size
    return (2, size) if row.estimate.limit == "capacity" else (1, -(row.estimate.decode_tps or 0))
