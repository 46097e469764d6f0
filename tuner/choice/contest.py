"""Playing a comparison: each model in turn, and then paired rounds where the lead is small."""

import hmac
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

from tuner.choice.sitting import Heard, Sitting
from tuner.confirm.rounds import Pair, Side, SideFailed
from tuner.core.decision import Round
from tuner.core.errors import TunerError
from tuner.core.metrics import LATENCY
from tuner.core.outcome import Outcome, Status, TrialFailed
from tuner.core.progress import Progress
from tuner.hardware.gpu import Gpu
from tuner.measure.calibration import FIRST_CALL_SECONDS
from tuner.measure.interference import Interference
from tuner.measure.retries import with_retry
from tuner.quality.answers import LABEL_TOKENS, LEAST_WHOLE_TOKENS, ROOM_FOR_MORE
from tuner.quality.differences import WHOLE, values_of
from tuner.quality.expected import Mark, shown
from tuner.quality.scorer import Scorer
from tuner.servers.protocol import Server
from tuner.storage.comparisons import ComparisonLog
from tuner.study.budget import MAX_STEPS, patience_for
from tuner.study.comparison import Judgement
from tuner.study.standings import (
    CLEAR_GAIN,
    Answered,
    Duel,
    Entrant,
    Load,
    Stopped,
    as_sample,
    mean_seconds,
)
from tuner.workload.run import Run
from tuner.workload.workload import THINKING_ANSWER_CAP

REQUESTS_OF_A_ROUND = 3


@dataclass(frozen=True)
class _Duels:
    """It is a `Ledger`."""

    log: ComparisonLog
    entrant: Entrant
    attempt: int

    def rounds(self) -> list[Round]:
        return self.log.standings.rounds(self.entrant)

    def add(self, played: Round) -> None:
        self.log.add(Duel(self.entrant.key, replace(played, attempt=self.attempt)))


class Contest:
    def __init__(
        self,
        log: ComparisonLog,
        servers: Mapping[Entrant, Server],
        run: Run,
        scorer: Scorer,
        gpus: Sequence[Gpu],
        progress: Progress,
    ) -> None:
        self._log, self._standings = log, log.standings
        self._scorer, self._progress = scorer, progress
        interference = Interference()
        self._sittings = {
            entrant: Sitting(server, entrant.think, run, gpus, interference)
            for entrant, server in servers.items()
        }

    def play(self, *, in_full: bool) -> None:
        standings = self._standings
        for entrant in standings.lineup.entrants:
            try:
                with_retry(partial(self._answer_all, entrant, in_full))
            except TrialFailed as failure:
                if entrant == standings.first:
                    raise TunerError(
                        f"{entrant} can't answer your requests: {failure}. Name another first "
                        "with --model, or mend that and run this again."
                    ) from failure
                self._log.add(Stopped(entrant.key, str(failure), failure.status is Status.TOO_SLOW))
        for entrant in standings.challengers():
            if not standings.proven_gain(entrant):
                self._play_rounds(entrant)
            if standings.proven_gain(entrant):
                return

    def _answer_all(self, entrant: Entrant, in_full: bool) -> None:
        standings, sitting = self._standings, self._sittings[entrant]
        answers, count = standings.answers(entrant), standings.question.requests
        if standings.is_whole(entrant) or (not in_full and standings.why_hopeless(entrant)):
            return
        is_patient = in_full or entrant == standings.first

        def limits(place: int) -> tuple[int, float]:
            seconds = FIRST_CALL_SECONDS if is_patient else self._patience(entrant)
            return self._most_tokens(entrant, place), seconds

        self._progress.stage(f"Loading {entrant}")
        try:
            with sitting.loaded(self._answer_room()) as loaded:
                raised = loaded.context if sitting.has_raised_context else None
                self._log.add(Load(entrant.key, loaded.seconds, loaded.memory.model_bytes, raised))
                self._progress.stage(f"Asking {entrant}", len(answers), count)
                for heard in sitting.answers(len(answers), limits):
                    self._log.add(self._marked(entrant, heard))
                    if not in_full and standings.why_hopeless(entrant):
                        return
                    left = (count - len(answers)) * mean_seconds(answers)
                    self._progress.stage(f"Asking {entrant}", len(answers), count, left)
        except TrialFailed as failure:
            if failure.status is not Status.TIMED_OUT or is_patient:
                raise
            why = f"it is far slower than {standings.no_worse()[0]}"
            raise TrialFailed(Status.TOO_SLOW, why) from failure

    def _patience(self, entrant: Entrant) -> float:
        """Past this, it has taken longer than the leader took for all requests."""
        standings = self._standings
        leader = [each.seconds for each in standings.answers(standings.no_worse()[0])]
        spent = sum(each.seconds for each in standings.answers(entrant))
        return max(CLEAR_GAIN * sum(leader) - spent, patience_for(max(leader)))

    def _answer_room(self) -> int:
        first = self._standings.answers(self._standings.first)
        return max((each.tokens for each in first), default=LABEL_TOKENS)

    def _most_tokens(self, entrant: Entrant, place: int) -> int:
        """Small models run on for ever now and then, and that isn't waited for."""
        first = self._standings.first
        if entrant == first or (entrant.thinks and entrant.think is not False):
            return THINKING_ANSWER_CAP
        usual = self._standings.answers(first)[place].tokens
        return min(max(ROOM_FOR_MORE * usual, LEAST_WHOLE_TOKENS), THINKING_ANSWER_CAP)

    def _marked(self, entrant: Entrant, heard: Heard) -> Answered:
        request, answer, timing = heard.entry.request, heard.answer, heard.timing
        standings, is_first = self._standings, entrant == self._standings.first
        values, hashes = values_of(request, answer), {}
        if self._scorer:
            mark = self._scorer.mark(request, answer)
        else:
            # The request's text keys the hashes, so that no one can guess a label from a study.
            def hashed(text: str) -> str:
                return hmac.digest(request.text.encode(), text.encode(), "sha256").hex()[:12]

            own = values or {WHOLE: answer.text.strip().casefold()}
            hashes = {hashed(name): hashed(value) for name, value in own.items()}
            place = len(standings.answers(entrant))
            known = hashes if is_first else standings.answers(standings.first)[place].values
            mistakes = [
                f"{name or 'the answer'} is {shown(value) if name == WHOLE else value}"
                for name, value in own.items()
                if known.get(hashed(name)) != hashed(value)
            ]
            # A field or a call that is added is a difference too.
            right = len(known.items() & hashes.items()) - len(hashes.keys() - known.keys())
            mark = Mark(max(right, 0), len(known), mistakes)
        if answer.cut_at and not is_first and mark.of:
            mark = Mark(0, mark.of, [f"it hasn't ended after {answer.cut_at} tokens"])
        return Answered(
            entrant.key,
            request.origin,
            timing.total_seconds,
            heard.entry.weight,
            timing.answer_tokens,
            heard.interference,
            mark.right,
            mark.of,
            mark.mistakes,
            hashes if is_first else {},
            is_prose=not values,
        )

    def _play_rounds(self, entrant: Entrant) -> None:
        standings = self._standings
        earlier = list(standings.rounds(entrant))
        attempt = 1 + max((each.attempt for each in earlier), default=0)
        sides = (Side(partial(self._timed, each), {}) for each in (standings.first, entrant))
        pair = Pair(next(sides), next(sides), 0, random.Random(len(earlier)))

        def goes_on(found: Judgement) -> bool:
            played = len(found.rounds) - len(earlier)
            self._progress.stage(f"Timing {entrant} against {standings.first}", played, MAX_STEPS)
            is_open = found.is_promising or not played
            return found.needs_more or (is_open and not found.is_faster and played < MAX_STEPS)

        try:
            pair.compare(_Duels(self._log, entrant, attempt), LATENCY, goes_on)
        except SideFailed as failure:
            self._progress.warn(f"{entrant} and {standings.first} can't be timed again: {failure}")

    def _timed(self, entrant: Entrant, *_: object, **__: Any) -> Outcome:
        """It is a `Measure`: the model's time, at the pace that its first requests have now."""
        standings, sitting = self._standings, self._sittings[entrant]

        def limits(place: int) -> tuple[int, float]:
            return self._most_tokens(entrant, place), FIRST_CALL_SECONDS

        try:
            with sitting.loaded(self._answer_room()):
                heard = list(islice(sitting.answers(0, limits), REQUESTS_OF_A_ROUND))
        except TrialFailed as failure:
            return Outcome(failure.status, str(failure))
        then = sum(each.seconds for each in standings.answers(entrant)[: len(heard)])
        pace = sum(each.timing.total_seconds for each in heard) / then
        disturbed = fmean(each.interference for each in heard)
        return Outcome(
            Status.MEASURED, sample=as_sample(pace * standings.seconds(entrant), disturbed)
        )
