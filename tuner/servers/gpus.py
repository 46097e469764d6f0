"""The GPUs that a private server may use, and the names that they have in a study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tuner.core.outcome import Status, TrialFailed
from tuner.core.values import Config
from tuner.knobs.gpu_lists import GPU_KNOBS, listed_gpus, names_gpu
from tuner.ollama.devices import SELECTING, Device
from tuner.ollama.variables import SELECTING_VARIABLES
from tuner.servers.read_back_gpus import cards_of


@dataclass(frozen=True)
class StudyGpus:
    """A study names the GPUs of its first worker, and each worker uses its own instead."""

    ids: Sequence[str]
    settings: Mapping[str, str]  # of that worker's server
    own: Config  # and what its user ran


@dataclass(frozen=True)
class Allotment:
    devices: Sequence[Device]
    imposed: Mapping[str, str]  # the settings that keep the server to those

    @property
    def ids(self) -> list[str]:
        return [card.id for card in cards_of(self.devices)]

    def require_within(self, variables: Mapping[str, str], settings: Mapping[str, str]) -> None:
        """Whatever a space or an earlier study names, no server gets a card beyond the user's."""
        if not any(name in settings for name in SELECTING_VARIABLES):
            return
        if "OLLAMA_VULKAN" in variables and "OLLAMA_VULKAN" in self.imposed:
            raise TrialFailed(Status.UNAVAILABLE, "Vulkan would reach GPUs outside your allocation")
        for name in variables.keys() & SELECTING_VARIABLES:
            own = [d.id for d in self.devices if name in SELECTING.get(d.library, ())]
            own += _words(settings.get(name, ""))
            for word in set(_words(variables[name])) - {"", "-1"}:
                if not any(names_gpu(word, i) or names_gpu(i, word) for i in own):
                    reason = f"{name}={variables[name]} names a GPU outside your allocation"
                    raise TrialFailed(Status.UNAVAILABLE, reason)


@dataclass(frozen=True)
class GpuNames:
    """Translates between a study's names for GPUs and a worker's."""

    # Single GPUs, and perhaps a whole list, for which "" leaves the knob unset.
    by_study_name: Mapping[str, str]

    @classmethod
    def between(cls, study: StudyGpus, ids: Sequence[str], own: Config) -> "GpuNames":
        names = dict(zip(study.ids, ids, strict=False))
        for knob in GPU_KNOBS:
            if listed := study.own.get(knob):
                names[str(listed)] = str(own[knob] or "")
        return cls(names)

    def for_worker(self, config: Config) -> Config:
        return _renamed(config, self.by_study_name)

    def for_study(self, config: Config) -> Config:
        return _renamed(config, {own: name for name, own in self.by_study_name.items() if own})


def _renamed(config: Config, names: Mapping[str, str]) -> Config:
    renamed = dict(config)
    for knob in GPU_KNOBS:
        if names and (listed := config.get(knob)):
            each = ",".join(names.get(word, word) for word in listed_gpus(listed))
            renamed[knob] = names.get(str(listed), each) or None
    return renamed


def _words(listed: str) -> list[str]:
    return listed.replace(" ", "").split(",")
