"""Prompts and their known answers in a spreadsheet that was saved as text."""

import csv
import io
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tuner.core.errors import BadInput
from tuner.system.files import MAX_TEXT_BYTES
from tuner.workload.bodies import request_from
from tuner.workload.fields import EXPECTED_KEYS
from tuner.workload.json_values import without_repeats
from tuner.workload.known_answers import may_be_expected
from tuner.workload.request import Request

_TITLE_ROWS, _LONGEST_HEADER = 10, 5000
_SENT = {"prompt": "prompt", "system": "system", "system_prompt": "system", "format": "format"}
_FIELD = re.compile(r"expected((?:\.\w[\w -]*)+)")  # `expected.order` holds one field.


class Table(NamedTuple):
    requests: list[Request]
    unread: list[str]  # These columns are no part of a request.


class _Header(NamedTuple):
    delimiter: str
    row: int
    names: list[str]


def table_in(text: str, label: str, source: str) -> Table | None:
    """None unless a column has known answers, since any other table is a prompt."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    if not (header := _header(text, Path(label).suffix.lower() in (".csv", ".tsv"))):
        return None
    names, requests, line = header.names, [], 1
    rows = _rows(io.StringIO(text), header.delimiter, strict=True)
    try:
        for number, cells in enumerate(rows):
            if number == header.row:
                _require_clear(names)
            elif number > header.row and any(map(str.strip, cells)):
                body = _body(names, cells)
                requests.append(request_from(body, source, file=label, place=f"line {line}"))
            line = rows.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{label}, line {line}: {error}. Check its quotes.") from None
    except ValueError as error:
        raise BadInput(f"{label}, line {line}: {error}") from None
    unread = (name for name in names if name not in (*_SENT, "", "id"))
    return Table(requests, [name for name in unread if not _is_known_answer(name)])


def _rows(lines: Iterable[str], delimiter: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _header(text: str, is_named: bool) -> _Header | None:
    """A file of another name must begin with the header, as Excel's Unicode text does."""
    lines = io.StringIO(text[: _TITLE_ROWS * _LONGEST_HEADER])
    for row, line in enumerate(islice(lines, _TITLE_ROWS if is_named else 1)):
        for delimiter in ",;\t|" if is_named else "\t":
            names = list(map(_name, next(_rows([line], delimiter), [])))
            has_known = is_named and sum(map(bool, names)) > 1 and any(map(_is_known_answer, names))
            may_have = any(_is_known_answer(name) or may_be_expected(name) for name in names)
            if has_known or ("prompt" in names and may_have):
                return _Header(delimiter, row, names)
    return None


def _require_clear(names: list[str]) -> None:
    as_text = "If the table is your prompt, add --prompt-as-text."
    if "prompt" not in names:
        raise ValueError(f"there are known answers, but no column `prompt`. Rename one. {as_text}")
    if not any(map(_is_known_answer, names)):
        name = next(filter(may_be_expected, names))
        raise ValueError(f"if `{name}` has the right answers, rename it to `expected`. {as_text}")


def _name(cell: str) -> str:
    """A field's own name keeps its spelling."""
    column, dot, field = cell.strip().partition(".")
    return re.sub(r"[\s-]+", "_", column.lower()) + dot + field


def _is_known_answer(name: str) -> bool:
    return name in EXPECTED_KEYS or bool(_FIELD.fullmatch(name))


def _body(names: list[str], cells: list[str]) -> dict[str, Any]:
    if any(map(str.strip, cells[len(names) :])):
        raise ValueError("it has more cells than there are columns. Put the text in quotes.")
    used = zip(names, cells, strict=False)
    row = without_repeats(
        [(_SENT.get(n, n), c) for n, c in used if c.strip() and (n in _SENT or _is_known_answer(n))]
    )
    for name in sorted(filter(_FIELD.fullmatch, row)):
        holder, (*path, last) = row, name.split(".")
        for step in path:
            if not isinstance(holder := holder.setdefault(step, {}), dict):
                raise ValueError(f"it has both `{step}` and fields of that. Keep one kind.")
        holder[last] = row.pop(name)
    return row
