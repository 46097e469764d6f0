"""Whether answers are right, by the user's check or else by their known answers."""

from collections.abc import Sequence

from tuner.core.comparison import Score
from tuner.core.deadline import Deadline
from tuner.quality import expected
from tuner.quality.answers import Answer
from tuner.quality.expected import Mark
from tuner.quality.user_check import run_check
from tuner.workload.known_answers import distinct
from tuner.workload.request import Request


class Scorer:
    """It is false where the user gave neither."""

    def __init__(self, requests: Sequence[Request], check: str | None, deadline: Deadline) -> None:
        """It refuses known answers that are ambiguous, before any long work."""
        self.check, self._deadline = check, deadline
        known = [each for each in requests if each.expected is not None]
        self._has_known = bool(known)
        for request in () if not distinct(known) or check else known:
            expected.known_answer(request)
        self._marks: dict[tuple[str, str, str], Mark] = {}

    def __bool__(self) -> bool:
        return bool(self.check) or self._has_known

    def covers(self, request: Request) -> bool:
        return bool(self.check) or request.expected is not None

    def mark(self, request: Request, answer: Answer) -> Mark:
        if not self.check:
            return expected.mark(request, answer) if self.covers(request) else Mark()
        if (name := (request.sha256, answer.text, str(answer.calls))) not in self._marks:
            why = run_check(self.check, request, answer, self._deadline)
            self._marks[name] = Mark(0, 1, [why]) if why else Mark(1, 1)
        return self._marks[name]

    def score(self, requests: Sequence[Request], answers: Sequence[Answer]) -> Score:
        marks = list(map(self.mark, requests, answers))
        right, of = sum(each.right for each in marks), sum(each.of for each in marks)
        return Score(right, of, sum(bool(each.of) for each in marks))
