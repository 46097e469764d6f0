"""How greedy answers compare with the baseline's, and with the right ones."""

from dataclasses import dataclass, field, replace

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
