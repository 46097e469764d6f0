"""The configurations that a study may try."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from tuner.core.sizing import Sizing
from tuner.core.values import Config, Value
from tuner.knobs import KNOBS, knob
from tuner.knobs.config import changes, harmless, key
from tuner.knobs.definition import Implies, Proposal

_IMPLICATIONS = [implied for row in KNOBS.values() for implied in row.implies]
_EXCLUSIONS = [row.excludes for row in KNOBS.values() if row.excludes]


@dataclass(frozen=True)
class Space:
    choices: dict[str, list[Value]]
    fixed: Config  # held in every trial but the baseline
    baseline: Config
    defaults: Config  # what the baseline turned out to run with, where that holds for others too
    sizing: Sizing | None = None  # None without a GPU, and for an unknown architecture
    placed: int | None = None  # the baseline's layers on GPUs
    slow_gpu: bool = False  # the baseline answered more slowly there than a CPU is expected to
    cures: Config = field(default_factory=dict)  # for the baseline's diagnosed faults

    @property
    def size(self) -> int:
        return math.prod(len(values) for values in self.choices.values())

    def parameters(self) -> dict[str, list[Value]]:
        """Every value that a knob can have in a trial, for the knobs that vary."""
        extra: dict[str, list[Value]] = {name: [value] for name, value in self.fixed.items()}
        for name in self.choices | self.fixed:
            for implied in filter(self._must_be_set, knob(name).implies):
                extra.setdefault(implied.switch, [True])
        values = {
            name: list(dict.fromkeys([own, *self.choices.get(name, []), *extra.get(name, [])]))
            for name, own in self.baseline.items()
        }
        return {name: listed for name, listed in values.items() if len(listed) > 1}

    def cured(self, config: Config) -> Config:
        """The baseline's slow faults cured, for calls of which only the answer matters."""
        return config | {
            n: v for n, v in harmless(self.cures).items() if config[n] == self.baseline[n]
        }

    def choice_for(self, config: Config) -> Config | None:
        """The configuration of this space that has these values, if there is one."""
        chosen = {}
        for name, values in self.choices.items():
            wanted = self.resolved({name: config.get(name, self.baseline[name])})
            alike = [value for value in values if self.resolved({name: value}) == wanted]
            if not alike:
                return None
            chosen[name] = config[name] if config.get(name, "") in alike else alike[0]
        return self.complete(chosen)

    def configs(self) -> Iterator[Config]:
        for values in itertools.product(*self.choices.values()):
            yield self.complete(dict(zip(self.choices, values, strict=True)))

    def count_changes(self, at_most: int) -> int:
        """The distinct configurations beside the baseline."""
        found = {self.identity(self.baseline)}
        for config in filter(self.can_run, self.configs()):
            found.add(self.identity(config))
            if len(found) > at_most:
                break
        return len(found) - 1

    def complete(self, chosen: Config) -> Config:
        """A whole configuration, with the user's own value wherever a choice changes nothing."""
        config = self.baseline | chosen | self.fixed
        for name in chosen.keys() - self.fixed.keys():
            # A layer count that automatic placement reaches today still pins it tomorrow.
            if not knob(name).settled_anew and chosen[name] == self.defaults.get(name):
                config[name] = self.baseline[name]
        proposal = self._proposal(config)
        for implied in filter(self._must_be_set, _IMPLICATIONS):
            if implied.when(proposal) and chosen.get(implied.switch) is not False:
                config[implied.switch] = self.fixed.get(implied.switch, True)
        return config

    def can_run(self, config: Config) -> bool:
        proposal = self._proposal(config)
        if any(implied.is_broken_by(proposal) for implied in _IMPLICATIONS):
            return False
        return not any(excludes(proposal) for excludes in _EXCLUSIONS)

    def identity(self, config: Config) -> str:
        """Equal for configurations that are expected to run alike."""
        return key(self.resolved(config))

    def resolved(self, config: Config) -> Config:
        """With what Ollama chose for the baseline in place of each None."""
        return {n: self.defaults.get(n) if v is None else v for n, v in config.items()}

    def _proposal(self, config: Config) -> Proposal:
        changed = changes(config, self.baseline)
        return Proposal(config, changed, [knob(name) for name in changed], self.defaults)

    def _must_be_set(self, implied: Implies) -> bool:
        return not implied.trusts_default or self.defaults.get(implied.switch) is False
