"""All that a study is made of. Observations are only ever added, and never changed."""

from dataclasses import dataclass

from tuner.core.decision import Decision, Round
from tuner.core.outcome import Trial
from tuner.study.evidence import Finding
from tuner.study.records import ModelSource, Repeat, Texts


@dataclass(frozen=True)
class SearchEnded:
    trials: int  # The search has nothing to add within a budget of this many.


@dataclass(frozen=True)
class Variant:
    name: str
    source: ModelSource


@dataclass(frozen=True)
class Exported:
    folder: str


Observation = Trial | Repeat | Round | Finding | SearchEnded | Decision | Variant | Texts | Exported
