"""The values in a JSON file, one at a time: a single one, an array's, or one after another."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from tuner.core.units import show_bytes
from tuner.system.files import MAX_TEXT_BYTES

MAX_NESTING = 64
MAX_CONTAINERS = 5_000_000  # each takes far more memory than its brackets take in a file
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep. Flatten it."
_VISIBLE = re.compile(r"\S")


class Torn(ValueError):
    """The last line of the text is not whole."""


class Pool:
    """Keeps one copy of each string, as every request of a chat repeats the earlier ones."""

    def __init__(self) -> None:
        self._strings: dict[str, str] = {}
        self._containers = 0

    def shared(self, value: Any, depth: int = 0) -> Any:
        """The same value. A ValueError names what couldn't be sent as JSON again."""
        if depth == MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, str):
            return self._string(value)
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{value} is no number in JSON. Give a number, or leave the key out.")
        if not isinstance(value, dict | list):
            return value
        self._containers += 1
        if self._containers > MAX_CONTAINERS:
            raise ValueError(
                f"the workload has over {MAX_CONTAINERS:,} objects and arrays. Give a part of it."
            )
        if isinstance(value, list):
            return [self.shared(item, depth + 1) for item in value]
        return {self._string(name): self.shared(item, depth + 1) for name, item in value.items()}

    def _string(self, text: str) -> str:
        if (known := self._strings.get(text)) is not None:
            return known
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("a \\u escape is half of a character. Remove it.") from None
        self._strings[text] = text
        return text


class Values:
    """Holds little more of the text than one value. A ValueError is about `place`."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces = iter(pieces)
        self._decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
        self._text = ""
        self._at = 0
        self._line = self._column = 1  # of `_at`
        self.place = "line 1"

    def __iter__(self) -> Iterator[Any]:
        while first := self._peek():
            if first == "[":
                yield from self._items()
            else:
                self.place = f"line {self._line}"
                yield self._value()

    def _items(self) -> Iterator[Any]:
        self._move(self._at + 1)
        number = 0
        while (mark := self._peek()) != "]":
            if number:
                if mark != ",":
                    raise ValueError("not valid JSON: no comma or ] comes after it. Add one.")
                self._move(self._at + 1)
                self._peek()
            number += 1
            self.place = f"line {self._line}, item {number}"
            yield self._value()
        self._move(self._at + 1)

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise ValueError(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                # A value that is only cut off has no line break after the place of the error.
                if _VISIBLE.search(self._text[error.pos :].partition("\n")[2]) or not self._grow():
                    raise self._invalid(error) from None
            else:
                self._move(end)
                return value

    def _invalid(self, error: json.JSONDecodeError) -> ValueError:
        rest = self._text[self._at :].rstrip()
        self._move(min(error.pos, self._at + len(rest)))
        kind = ValueError if "\n" in rest else Torn
        return kind(
            f"not valid JSON: {error.msg.removesuffix(' at')} at line {self._line}, column "
            f'{self._column}. Write each request as an object like {{"prompt": "Hello"}}.'
        )

    def _peek(self) -> str:
        """Moves to the next character that is no space. At the end there is none."""
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._grow():
                return ""
        self._move(found.start())
        return found[0]

    def _grow(self) -> bool:
        """To twice the length, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        if held > MAX_TEXT_BYTES:
            raise ValueError(f"a request is over {show_bytes(MAX_TEXT_BYTES)}. Leave it out.")
        more, added = [], 0
        for piece in self._pieces:
            more.append(piece)
            added += len(piece)
            if added > min(held, MAX_TEXT_BYTES - held):
                break
        if added:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return added > 0

    def _move(self, to: int) -> None:
        last_break = self._text.rfind("\n", self._at, to)
        self._line += self._text.count("\n", self._at, to)
        self._column = self._column + to - self._at if last_break < 0 else to - last_break
        self._at = to


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name!r} is set twice. Keep one.")
        found[name] = value
    return found
