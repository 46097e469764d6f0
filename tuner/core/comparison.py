"""How greedy answers compare with the baseline's, and with the right ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from tuner.core.values import Config


@dataclass(frozen=True)
class Difference:
    """In the answers to one request. `fields`, `before` and `after` hold the user's text."""

    request: int  # from 1
    same_characters: int
    changed_fields: int | None = None  # where both are JSON, or call tools
    fields: list[str] = field(default_factory=list)
    before: str = ""  # a few words around the place
    after: str = ""
    source: str = ""  # This is the request's file and line.
    changes_value: bool = False  # A value is one in JSON, a tool call or a short label.

    def without_text(self) -> "Difference":
        return replace(self, fields=[], before="", after="")


@dataclass(frozen=True)
class Comparison:
    requests: int
    differences: list[Difference]
    token_limit: int | None = None  # where it ended an answer, so that only its start is compared
    cures: Config = field(default_factory=dict)  # that a baseline too slow to wait for was given

    @property
    def changed_values(self) -> list[Difference]:
        return [each for each in self.differences if each.changes_value]

    def without_text(self) -> "Comparison":
        return replace(self, differences=[each.without_text() for each in self.differences])


@dataclass(frozen=True)
class Score:
    """It counts fields, or whole answers where there are none."""

    right: int
    of: int
    requests: int


class JudgedBy(StrEnum):
    """Each that applies must find no loss. A result shows the counts of the first."""

    CHECK = "check"
    EXPECTED = "expected"
    AGREEMENT = "agreement"  # The reference's own answers count as right.


@dataclass(frozen=True)
class Mark:
    """It is the score of one answer."""

    right: int = 0
    of: int = 0
    mistakes: list[str] = field(default_factory=list, repr=False)  # These hold the user's text.

    @property
    def wrong(self) -> int:
        return self.of - self.right


@dataclass(frozen=True)
class Kept:
    """What another answer must share with the reference's. Its names and values are hashed."""

    values: dict[str, str]
    form: str = (
        ""  # It is "call", "json" or "text". Without one, these are only some of the values.
    )


def is_worse(before: Sequence[Mark], after: Sequence[Mark], weights: Sequence[float]) -> bool:
    """Whether more is wrong: by the count, or by how often each request is sent."""
    losses = [new.wrong - old.wrong for old, new in zip(before, after, strict=True)]
    weighted = sum(loss * weight for loss, weight in zip(losses, weights, strict=True))
    return sum(losses) > 0 or weighted > 1e-9 * sum(weights)
