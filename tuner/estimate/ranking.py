"""Several models on one machine, and the one to try first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tuner.estimate.plan import Estimate, Question, Subject, estimate
from tuner.estimate.weights import parameters

READABLE_TPS = 10  # about as fast as people read
# From the context that Ollama advises for agents down to its own smallest default.
_CONTEXTS = (65536, 32768, 16384, 8192, 4096)
_ROOMY = 16384  # a model that holds less is suggested only if no other does


@dataclass(frozen=True)
class Row:
    subject: Subject
    estimate: Estimate


@dataclass(frozen=True)
class Ranking:
    question: Question
    rows: list[Row]  # those that fit by size, then those that spill by speed, then the rest
    left_out: list[str]
    choice: Row | None  # estimated at the context that is suggested for it
    context: int

    @property
    def installed(self) -> bool:
        return any(row.subject.installed for row in self.rows)


def rank(
    subjects: Sequence[Subject],
    question: Question,
    quantization: str | None,
    left_out: list[str],
    *,
    context_given: bool,
) -> Ranking:
    def row_of(subject: Subject, context: int) -> Row:
        asked = replace(question, settings=replace(question.settings, context=context))
        return Row(subject, estimate(subject, quantization or subject.usual_quantization, asked))

    least = question.settings.context
    too_short = [subject.label for subject in subjects if subject.longest_context < least]
    rows = [row_of(subject, least) for subject in subjects if subject.longest_context >= least]
    rows.sort(key=_place)
    choice, context = _choice(rows), least
    if choice and choice.estimate.fits and not context_given:
        longer = (n for n in _CONTEXTS if least < n <= (choice.estimate.largest_context or 0))
        # With num_gpu Ollama no longer makes room for other programs, so do without if possible.
        forced = choice.estimate.needs_num_gpu
        easy = (n for n in longer if forced or not row_of(choice.subject, n).estimate.needs_num_gpu)
        context = next(easy, least)
        choice = row_of(choice.subject, context)
    return Ranking(question, rows, [*left_out, *too_short], choice, context)


def _place(row: Row) -> tuple[int, float]:
    size = parameters(row.subject.shape) if row.subject.shape else 0
    if row.estimate.fits:
        return 0, -size
    return (2, size) if row.estimate.limit == "capacity" else (1, -(row.estimate.decode_tps or 0))


def _choice(rows: list[Row]) -> Row | None:
    """The largest that fits with room to work in and answers readably, or else the fastest."""
    running = [row for row in rows if row.estimate.limit != "capacity"]
    quick = [row for row in running if (row.estimate.decode_tps or READABLE_TPS) >= READABLE_TPS]
    fitting = [row for row in quick if row.estimate.fits]
    roomy = [
        row
        for row in fitting
        if not row.estimate.needs_num_gpu
        and (row.estimate.largest_context or 0) >= min(_ROOMY, row.subject.longest_context)
    ]
    fastest = sorted(running, key=lambda row: -(row.estimate.decode_tps or 0))
    return next(iter(roomy or fitting or fastest), None)
