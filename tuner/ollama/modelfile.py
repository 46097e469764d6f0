"""Modelfile text, read and written by Ollama's own rules."""

import re
from dataclasses import dataclass

from tuner.core.errors import BadInput, did_you_mean

KEYWORDS = (
    *("FROM", "ADAPTER", "DRAFT", "TEMPLATE", "SYSTEM", "RENDERER", "PARSER", "REQUIRES"),
    *("PARAMETER", "LICENSE", "MESSAGE"),
)
ROLES = ("system", "user", "assistant")
_GAP = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_KEYWORD = re.compile(r"([A-Za-z]+)[ \t]")
_NAME = re.compile(r"([A-Za-z0-9_]+)[ \t]")
_LINE = re.compile(r"([^\r\n]*)([\r\n]?)")


@dataclass(frozen=True)
class Instruction:
    keyword: str
    value: str
    name: str = ""  # a parameter's name, or a message's role


@dataclass(frozen=True)
class Located:
    instruction: Instruction
    line: int
    start: int
    end: int


def parse(text: str, source: str) -> list[Located]:
    found = []
    position, line, counted = 0, 1, 0
    while (position := _end(_GAP, text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        try:
            instruction, position = _instruction(text, position)
        except ValueError as error:
            raise BadInput(f"{source}, line {line}: {error}") from None
        found.append(Located(instruction, line, counted, position))
    if not any(item.instruction.keyword == "FROM" for item in found):
        raise BadInput(f"{source} has no FROM line. Add one that names the model.")
    return found


def write(instruction: Instruction) -> tuple[str, bool]:
    """The instruction as text, and whether Ollama will read exactly its value back."""
    head = f"{instruction.keyword} {instruction.name}".rstrip()
    value = instruction.value
    bare = [value] if re.fullmatch(r"[\w./:@+-]+", value) else []
    for body in (*bare, f'"{value}"', f'"""{value}"""'):
        text = f"{head} {body}"
        try:
            if _instruction(text, 0) == (instruction, len(text)):
                return text, True
        except ValueError:
            continue
    # There are no escapes. A third quote would end the value and let the rest be instructions.
    harmless = re.sub(r'"{3,}(?=[ \t]*(?:[\r\n]|\Z))', '""', _printable(value))
    harmless = re.sub(r'\A"*(?=[ \t]*[\r\n])', "", harmless)
    return f'{head} """{harmless}"""', False


def _instruction(text: str, position: int) -> tuple[Instruction, int]:
    word = _KEYWORD.match(text, position)
    keyword = word[1].upper() if word else ""
    if not word or keyword not in KEYWORDS:
        raise ValueError(
            f"a line starts with one of {', '.join(KEYWORDS)}, then a space."
            + did_you_mean(keyword, KEYWORDS)
        )
    name, position = "", word.end()
    if keyword in ("PARAMETER", "MESSAGE"):
        match = _NAME.match(text, position)
        if not match:
            raise ValueError(f"{keyword} takes one space, a name and a value.")
        name, position = match[1], match.end()
        if keyword == "MESSAGE" and name not in ROLES:
            raise ValueError(f"a message's role is one of {', '.join(ROLES)}, not {name}.")
    value, position = _value(text, position)
    return Instruction(keyword, value, name), position


def _value(text: str, position: int) -> tuple[str, int]:
    """A quoted value ends with the first line that ends in its opening quotes."""
    lines: list[str] = []
    quotes = None
    for match in _LINE.finditer(text, position):
        line = _printable(match[1])
        if quotes is None:
            line = line.lstrip(" \t")
            quotes = next(mark for mark in ('"""', '"', "") if line.startswith(mark))
            line = line.removeprefix(quotes)
        if line.rstrip(" \t").endswith(quotes):
            return "".join(lines) + line.rstrip(" \t").removesuffix(quotes), match.end(1)
        lines.append(line + match[2])
    raise ValueError("the quote that opens here is never closed at the end of a line.")


def _printable(text: str) -> str:
    return "".join(c for c in text if c.isprintable() or c in "\t\r\n")


def _end(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
