"""One study, kept in Optuna's storage so that optuna-dashboard can show it."""

import itertools
import warnings
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import optuna
import sqlalchemy
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.storages import BaseStorage, RDBStorage
from optuna.trial import FrozenTrial, TrialState

from tuner.core import config as configs
from tuner.core.config import Config
from tuner.core.decision import Decision, Verdict
from tuner.core.errors import TunerError
from tuner.core.evidence import Evidence, Limits
from tuner.core.outcome import Outcome, Sample, Status, Trial
from tuner.core.signals import uninterrupted
from tuner.study.records import FORMAT, Recipe, Record, Texts, dump, load

FORMAT_KEY = "tuner:format"
UPDATED_KEY = "tuner:updated"


class Study:
    @uninterrupted()
    def __init__(self, storage: BaseStorage, name: str) -> None:
        self.name, self._storage = name, storage
        self.optuna = optuna.load_study(study_name=name, storage=storage)
        self._attributes = self.optuna.user_attrs
        if self._attributes.get(FORMAT_KEY, FORMAT) > FORMAT:
            raise TunerError(
                f"The study {name} has format {self._attributes[FORMAT_KEY]}, and this tuner "
                f"reads up to {FORMAT}. Upgrade ollama-tuner."
            )
        self.record = load(Record, self._get("record"))
        self.space = self.record.space
        self.evidence = load(Evidence, self._get("evidence") or {"baseline": self.space.baseline})
        self.retimings = [(n, load(Sample, s)) for n, s in self._get("retimings") or []]
        # Further samples of leading trials: after which trial, of which, and the sample.
        self.repeats = [(n, of, load(Sample, s)) for n, of, s in self._get("repeats") or []]
        self.trials: list[Trial] = []
        self._admits: list[bool] = []  # for each trial, under the evidence as it was last saved
        self._ids: dict[int, int] = {}
        self._shown: dict[int, dict[str, Any]] = {}
        for frozen in self.optuna.get_trials(deepcopy=False):
            if "tuner:trial" in frozen.user_attrs:
                self._remember(frozen)

    @classmethod
    @uninterrupted()
    def create(cls, storage: BaseStorage, name: str, record: Record, baseline: Outcome) -> "Study":
        with suppress(KeyError):
            optuna.delete_study(study_name=name, storage=storage)  # see is_unfinished
        study = optuna.create_study(storage=storage, study_name=name, direction="minimize")
        study.set_user_attr("tuner:record", dump(record))
        with warnings.catch_warnings(action="ignore"):
            study.set_metric_names(["seconds per call"])
        created = cls(storage, name)
        created.append(record.space.baseline, baseline, searched=True)
        created._set("format", FORMAT)
        return created

    @staticmethod
    def is_unfinished(study: optuna.study._frozen.FrozenStudy) -> bool:
        """True for what a tuner leaves when it is killed in the middle of `create`."""
        return "tuner:record" in study.user_attrs and FORMAT_KEY not in study.user_attrs

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {name: CategoricalDistribution(v) for name, v in self.space.parameters().items()}

    @property
    def searched(self) -> int:
        return sum(trial.searched for trial in self.trials)

    def trial(self, number: int) -> Trial:
        return next(trial for trial in self.trials if trial.number == number)

    def admitted(self) -> list[Trial]:
        """The trials that may win as things stand, fastest first."""
        for trial in self.trials[len(self._admits) :]:
            self._admits.append(bool(trial.outcome.sample) and self.evidence.admits(trial.config))
        return sorted(itertools.compress(self.trials, self._admits), key=lambda t: t.seconds)

    @uninterrupted()
    def resume(self, limits: Limits, blind: str) -> None:
        """Take up the study under these limits, and tidy up after a run that was killed."""
        for frozen in self.optuna.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if frozen.number in self._ids:
                self._shown[frozen.number] = {}
            else:
                self._storage.set_trial_state_values(frozen._trial_id, TrialState.FAIL)
        if limits != self.evidence.limits:
            self.decision = None
        if limits.check != self.evidence.limits.check:
            self.evidence.checks = {}
        self.evidence.limits, self.evidence.blind = limits, blind
        self.evidence.unmeasurable = {}
        self.save_evidence()

    @uninterrupted()
    def ask(self, sampler: BaseSampler) -> tuple[optuna.Trial, Config]:
        self.optuna.sampler = sampler
        asked = self.optuna.ask(self.distributions)
        return asked, self.space.baseline | asked.params

    @uninterrupted()
    def tell(self, asked: optuna.Trial, outcome: Outcome, *, searched: bool = True) -> Trial:
        trial = Trial(asked.number, self.space.baseline | asked.params, outcome, searched)
        asked.set_user_attr("tuner:trial", dump(trial))
        self._ids[trial.number], self._shown[trial.number] = asked._trial_id, {}
        self.trials.append(trial)
        self._settle(first=len(self.trials) - 1)
        self._set("updated", datetime.now(UTC).isoformat())
        return self.trials[-1]

    @uninterrupted()
    def drop(self, asked: optuna.Trial) -> None:
        """For a trial that was interrupted, which says nothing about its configuration."""
        self._storage.set_trial_state_values(asked._trial_id, TrialState.FAIL)

    @uninterrupted()
    def append(self, config: Config, outcome: Outcome, *, searched: bool = False) -> Trial:
        with warnings.catch_warnings(action="ignore"):
            values = {name: config[name] for name in self.distributions}
            sampler = optuna.samplers.PartialFixedSampler(values, optuna.samplers.RandomSampler())
        return self.tell(self.ask(sampler)[0], outcome, searched=searched)

    def add_retiming(self, sample: Sample) -> None:
        self.retimings.append((self.trials[-1].number, sample))
        self._set("retimings", [(number, dump(sample)) for number, sample in self.retimings])

    def add_repeat(self, trial: Trial, sample: Sample) -> None:
        self.repeats.append((self.trials[-1].number, trial.number, sample))
        self._set("repeats", [(after, of, dump(sample)) for after, of, sample in self.repeats])

    @uninterrupted()
    def save_evidence(self) -> None:
        self._set("evidence", dump(self.evidence))
        self._admits = []
        self._settle()
        if (decision := self.decision) and self.trial(decision.winner).outcome.reason:
            self.decision = None
        self._set("updated", datetime.now(UTC).isoformat())

    @property
    def updated(self) -> datetime:
        return datetime.fromisoformat(self._get("updated"))

    @property
    def decision(self) -> Decision | None:
        stored = self._get("decision")
        return load(Decision, stored) if stored else None

    @decision.setter
    def decision(self, decision: Decision | None) -> None:
        self._set("decision", decision and dump(decision) | {"searched": self.searched})

    @property
    def decision_is_current(self) -> bool:
        """False where there is none, it is unconfirmed, or trials have been added since."""
        stored = self._get("decision") or {}
        return stored.get("searched") == self.searched and stored["verdict"] != Verdict.UNCONFIRMED

    @property
    def spent_within(self) -> int:
        """The budget under which the search ran out of configurations, if it has."""
        return int(self._get("spent within") or 0)

    @spent_within.setter
    def spent_within(self, trials: int) -> None:
        self._set("spent within", trials)

    @property
    def texts(self) -> Texts | None:
        return load(Texts, self._get("texts")) if self._get("texts") else None

    @texts.setter
    def texts(self, texts: Texts) -> None:
        self._set("texts", dump(texts))

    @property
    def out(self) -> str:
        """The folder that holds the winner's files."""
        return str(self._get("out") or "")

    @out.setter
    def out(self, folder: str) -> None:
        self._set("out", folder)

    def recipe(self, quantization: str) -> Recipe | None:
        stored = (self._get("recipes") or {}).get(quantization)
        return load(Recipe, stored) if stored else None

    def save_recipe(self, quantization: str, recipe: Recipe) -> None:
        self._set("recipes", (self._get("recipes") or {}) | {quantization: dump(recipe)})

    def _get(self, name: str) -> Any:
        return self._attributes.get(f"tuner:{name}")

    @uninterrupted()
    def _set(self, name: str, value: object) -> None:
        if value != self._get(name):
            self.optuna.set_user_attr(f"tuner:{name}", value)
            self._attributes[f"tuner:{name}"] = value

    def _remember(self, frozen: FrozenTrial) -> None:
        trial, shown = load(Trial, frozen.user_attrs["tuner:trial"]), frozen.user_attrs
        if "outcome" in shown:
            ruled = replace(trial.outcome, status=Status(shown["outcome"]), reason=shown["reason"])
            trial = replace(trial, outcome=ruled)
        self.trials.append(trial)
        self._ids[trial.number] = frozen._trial_id
        self._shown[trial.number] = {k: v for k, v in shown.items() if k != "tuner:trial"}

    def _settle(self, first: int = 0) -> None:
        """Bring each trial's state in line with the evidence.

        optuna-dashboard ignores constraints and crowns the fastest complete trial, so every
        trial that may not win is pruned, and again completed if a changed limit admits it.
        """
        best = self.admitted()[0].seconds
        reopened = False
        for index, trial in enumerate(self.trials[first:], first):
            if trial.outcome.sample:
                status, reason = self.evidence.refusal(trial.config) or (Status.MEASURED, "")
                if (
                    trial.seconds <= best
                    and not reason
                    and self.evidence.awaits_guard(trial.config)
                ):
                    status, reason = Status.UNGUARDED, "its drift is not measured yet"
                trial = replace(trial, outcome=replace(trial.outcome, status=status, reason=reason))
                self.trials[index] = trial
            shown = self._summary(trial)
            if shown != self._shown[trial.number]:
                reopened |= self._write(trial, shown)
        if reopened:  # Optuna keeps finished trials in a cache
            self.optuna = optuna.load_study(study_name=self.name, storage=self._storage)

    def _summary(self, trial: Trial) -> dict[str, Any]:
        """What the dashboard's table shows of a trial."""
        outcome, drift = trial.outcome, self.evidence.drift(trial.config)
        sample, model_bytes = outcome.sample, outcome.memory.model_bytes
        return {
            "reason": outcome.reason,
            "changes": configs.describe(configs.changes(trial.config, self.space.baseline)),
            "prompt seconds": sample and round(sample.prompt_seconds, 4),
            "answer seconds": sample and round(sample.answer_seconds, 4),
            "noisy": sample and sample.noisy,
            "drift": drift and round(drift.mean_kl, 5),
            "memory GiB": model_bytes and round(model_bytes / 2**30, 2),
            "outcome": str(outcome.status),
        }

    def _write(self, trial: Trial, shown: dict[str, Any]) -> bool:
        trial_id, before = self._ids[trial.number], self._shown[trial.number]
        if before:
            self._reopen(trial_id)
        for name, value in shown.items():
            if name not in before or before[name] != value:
                self._storage.set_trial_user_attr(trial_id, name, value)
        measured = trial.outcome.status is Status.MEASURED
        self._storage.set_trial_state_values(
            trial_id,
            TrialState.COMPLETE if measured else TrialState.PRUNED,
            [trial.seconds] if trial.outcome.sample else None,
        )
        self._shown[trial.number] = shown
        return bool(before)

    def _reopen(self, trial_id: int) -> None:
        """Optuna has no call that changes a finished trial."""
        if isinstance(self._storage, RDBStorage):
            with self._storage.engine.begin() as connection:
                statement = "UPDATE trials SET state = 'RUNNING' WHERE trial_id = :id"
                connection.execute(sqlalchemy.text(statement), {"id": trial_id})
        else:
            self._storage.get_trial(trial_id).state = TrialState.RUNNING
