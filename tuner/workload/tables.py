"""Prompts and their known answers in a spreadsheet that was saved as CSV."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from tuner.core.errors import BadInput
from tuner.system.files import MAX_TEXT_BYTES
from tuner.workload.bodies import request_from
from tuner.workload.fields import EXPECTED_KEYS
from tuner.workload.json_values import without_repeats
from tuner.workload.request import Request

SUFFIXES = (".csv", ".tsv")
_TITLE_ROWS = 10
_FIELD = "expected."  # A column named `expected.order` holds one field of the answer.


class _Header(NamedTuple):
    delimiter: str
    row: int
    names: list[str]


def requests_in_table(text: str, label: str, source: str) -> list[Request] | None:
    """None unless a column has known answers, since any other table is a prompt."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_BYTES))
    if not (header := _header(text)):
        return None
    requests, line = [], 1
    rows = csv.reader(io.StringIO(text), delimiter=header.delimiter, strict=True)
    try:
        for number, cells in enumerate(rows):
            if number == header.row and "prompt" not in header.names:
                raise ValueError("there are known answers, but no column `prompt`. Rename one.")
            if number > header.row and any(map(str.strip, cells)):
                body = _body(header.names, cells)
                requests.append(request_from(body, source, file=label, place=f"line {line}"))
            line = rows.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{label}, line {line}: {error}. Check its quotes.") from None
    except ValueError as error:
        raise BadInput(f"{label}, line {line}: {error}") from None
    return requests


def _header(text: str) -> _Header | None:
    for row, line in enumerate(islice(io.StringIO(text), _TITLE_ROWS)):
        for delimiter in ",;\t|":
            names = list(map(_name, next(csv.reader([line], delimiter=delimiter), [])))
            if sum(map(bool, names)) > 1 and any(map(_is_known_answer, names)):
                return _Header(delimiter, row, names)
    return None


def _name(cell: str) -> str:
    """A field's own name keeps its spelling, as the answer's JSON has it."""
    column, dot, field = cell.strip().partition(".")
    return re.sub(r"\s+", "_", column.lower()) + dot + field


def _is_known_answer(name: str) -> bool:
    return name in EXPECTED_KEYS or bool(re.fullmatch(r"expected\.\w[\w -]*", name))


def _body(names: list[str], cells: list[str]) -> dict[str, Any]:
    if any(map(str.strip, cells[len(names) :])):
        raise ValueError("it has more cells than there are columns. Put the text in quotes.")
    row = without_repeats(list(_used(names, cells)))
    fields = {n.removeprefix(_FIELD): row.pop(n) for n in list(row) if n.startswith(_FIELD)}
    if fields and row.keys() & EXPECTED_KEYS:
        raise ValueError("it has both a whole known answer and fields of one. Keep one kind.")
    return row | ({"expected": fields} if fields else {})


def _used(names: list[str], cells: list[str]) -> Iterator[tuple[str, str]]:
    for name, cell in zip(names, cells, strict=False):
        if cell.strip() and (name in ("prompt", "system", "format") or _is_known_answer(name)):
            yield name, cell
