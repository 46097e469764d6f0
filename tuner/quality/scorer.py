"""Whether answers are right: by the user's check, their known answers, or the reference's."""

from collections.abc import Sequence

from tuner.core.comparison import JudgedBy, Kept, Mark
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.quality import expected
from tuner.quality.agreement import kept_of
from tuner.quality.answers import Answer
from tuner.quality.user_check import run_check
from tuner.workload.known_answers import distinct
from tuner.workload.request import Request


class Scorer:
    """It is false where the user gave neither a check nor known answers."""

    def __init__(self, requests: Sequence[Request], check: str | None, deadline: Deadline) -> None:
        """It refuses known answers that are ambiguous, unless a check may know what they mean."""
        self._check, self._deadline = check, deadline
        self._known: set[str] = set()
        for request in distinct([each for each in requests if each.expected is not None]):
            try:
                expected.known_answer(request)
                self._known.add(request.sha256)
            except BadInput:
                if not check:
                    raise
        self.judges = [JudgedBy.CHECK] * bool(check) + [JudgedBy.EXPECTED] * bool(self._known)
        self._checked: dict[tuple[str, str, str], Mark] = {}

    def __bool__(self) -> bool:
        return bool(self.judges)

    def mark(self, judge: JudgedBy, request: Request, answer: Answer) -> Mark:
        if judge is JudgedBy.EXPECTED:
            return expected.mark(request, answer) if request.sha256 in self._known else Mark()
        assert self._check
        if (name := (request.sha256, answer.text, str(answer.calls))) not in self._checked:
            why = run_check(self._check, request, answer, self._deadline)
            self._checked[name] = Mark(0, 1, [why]) if why else Mark(1, 1)
        return self._checked[name]

    def kept(self, request: Request, answer: Answer) -> Kept:
        """What of the reference's answer must stay, because nothing else judges it."""
        if self._check or answer.failed:
            return Kept({})
        only = expected.unpinned(request, answer) if request.sha256 in self._known else None
        return kept_of(request, answer, only)
