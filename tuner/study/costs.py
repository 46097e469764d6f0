"""How long measuring takes, going by a study's trials so far."""

from dataclasses import dataclass
from statistics import median

from tuner.core.job import SHORT_ANSWER_TOKENS
from tuner.study.study import Study


@dataclass(frozen=True)
class Costs:
    load: float
    restart: float
    requests: int
    short_share: float  # of the answer, that a trial decodes
    baseline_prompt: float
    baseline_answer: float

    @classmethod
    def of(cls, study: Study) -> "Costs":
        outcomes, job = [trial.outcome for trial in study.trials], study.record.job
        restarts = [o.restart_seconds for o in outcomes if o.restart_seconds is not None]
        baseline = outcomes[0].sample
        assert baseline
        return cls(
            load=median([o.load_seconds for o in outcomes if o.load_seconds] or [0]),
            restart=median(restarts or [0]),
            requests=len(job.prompt_tokens),
            short_share=min((SHORT_ANSWER_TOKENS - 1) / max(job.answer_tokens - 1, 1), 1),
            baseline_prompt=baseline.prompt_seconds,
            baseline_answer=baseline.answer_seconds,
        )

    @property
    def trial(self) -> float:
        return self._sample(self.short_share)

    def search(self, trials: int) -> float:
        """With what comes between trials: re-timing, builds and the guard."""
        return 1.4 * trials * self.trial

    @property
    def whole_sample(self) -> float:
        return self._sample(1)

    def _sample(self, share: float) -> float:
        call = self.baseline_prompt + self.baseline_answer * share
        return self.load + self.restart + self.requests * call
