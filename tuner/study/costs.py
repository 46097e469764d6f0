"""How long measuring takes, going by a study's trials so far."""

from dataclasses import dataclass
from statistics import fmean, median

from tuner.core.profile import SHORT_ANSWER_TOKENS
from tuner.study.study import Study

FAR = 5  # times the leader's time: a baseline this slow is timed no more than it must be
LARGE_GAIN = 2  # which stands out from any noise in a few rounds


@dataclass(frozen=True)
class Costs:
    load: float
    restart: float
    calls: float  # one after another, in a trial
    confirming_calls: float
    short_share: float  # of the answer, that a trial decodes
    baseline_prompt: float
    baseline_answer: float
    leader_share: float  # of the baseline's time. Trials far behind the leader are given up.
    is_baseline_cut_off: bool

    @classmethod
    def of(cls, study: Study) -> "Costs":
        outcomes, profile = [trial.outcome for trial in study.trials], study.record.profile
        restarts = [o.restart_seconds for o in outcomes if o.restart_seconds is not None]
        samples = [outcome.sample for outcome in outcomes if outcome.sample]
        baseline, count = samples[0], len(samples[-1].timings)
        counts = count, max(count, len(profile.prompt_tokens) - count)
        short_share = min((SHORT_ANSWER_TOKENS - 1) / max(profile.answer_tokens - 1, 1), 1)
        under_load = profile.clients > 1  # where each client first sends a request that isn't timed
        share = study.admitted()[0].seconds / baseline.seconds
        return cls(
            median([o.load_seconds for o in outcomes if o.load_seconds] or [0]),
            median(restarts or [0]),
            counts[0] / profile.clients + under_load,
            counts[1] / profile.clients + under_load,
            short_share=1 if under_load else short_share,
            baseline_prompt=fmean(timing.first_token_seconds for timing in baseline.timings),
            baseline_answer=baseline.answer_seconds,
            leader_share=min(share, 1) if study.only_speed_counts else 1,
            is_baseline_cut_off=baseline.cut_off,
        )

    @property
    def is_baseline_far_slower(self) -> bool:
        return self.leader_share < 1 / FAR

    @property
    def is_gain_large(self) -> bool:
        return self.leader_share <= 1 / LARGE_GAIN

    @property
    def baseline_call(self) -> float:
        return self.baseline_prompt + self.baseline_answer

    @property
    def round(self) -> float:
        """One whole sample each of the baseline and the leader."""
        return self.whole_sample + self.whole_sample_at(self.leader_share)

    @property
    def trial(self) -> float:
        return self._sample(self.calls * self.leader_share, self.short_share)

    def search(self, trials: int) -> float:
        """With what comes between trials: re-timing, builds and the guard."""
        return 1.4 * trials * self.trial

    @property
    def whole_sample(self) -> float:
        return self._sample(self.confirming_calls, 1)

    def whole_sample_at(self, share: float) -> float:
        """Of a configuration that takes this share of the baseline's time."""
        return self._sample(self.confirming_calls * share, 1)

    def _sample(self, calls: float, share: float) -> float:
        call = self.baseline_prompt + self.baseline_answer * share
        return self.load + self.restart + calls * call
