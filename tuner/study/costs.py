"""How long measuring takes, going by the study so far."""

from dataclasses import dataclass
from statistics import fmean, median

from tuner.core.profile import SHORT_ANSWER_TOKENS
from tuner.study.study import Study

_RECENT_TRIALS = 20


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

    @classmethod
    def of(cls, study: Study) -> "Costs":
        outcomes = [trial.outcome for trial in study.trials[-_RECENT_TRIALS:]]
        profile, first = study.record.profile, study.trials[0]
        restarts = [outcome.restart_seconds or 0 for outcome in outcomes]
        own = sorted(study.baseline_samples()[first.machine_id], key=lambda s: s.seconds)
        baseline = own[(len(own) - 1) // 2]
        leader = study.admitted()[0]
        assert leader.outcome.sample
        count = len(leader.outcome.sample.timings)
        short_share = min((SHORT_ANSWER_TOKENS - 1) / max(profile.answer_tokens - 1, 1), 1)
        under_load = profile.clients > 1  # There each client first sends an untimed request.
        share = study.typical_cost(leader) / study.typical_cost(first)
        return cls(
            load=median(
                [outcome.load_seconds for outcome in outcomes if outcome.load_seconds] or [0]
            ),
            restart=median([seconds for seconds in restarts if seconds] or [0]),
            calls=count / profile.clients + under_load,
            confirming_calls=max(count, len(profile.prompt_tokens) - count) / profile.clients
            + under_load,
            short_share=1 if under_load else short_share,
            baseline_prompt=fmean(timing.first_token_seconds for timing in baseline.timings),
            baseline_answer=baseline.answer_seconds,
            leader_share=min(share, 1) if study.only_speed_counts else 1,
        )

    @property
    def baseline_call(self) -> float:
        return self.baseline_prompt + self.baseline_answer

    @property
    def trial(self) -> float:
        call = self.baseline_prompt + self.baseline_answer * self.short_share
        return self.load + self.restart + self.calls * self.leader_share * call

    @property
    def round(self) -> float:
        return self.whole_sample(1) + self.whole_sample(self.leader_share)

    def whole_sample(self, share: float) -> float:
        """Of a configuration that takes this share of the baseline's time."""
        return self.load + self.restart + self.confirming_calls * share * self.baseline_call
