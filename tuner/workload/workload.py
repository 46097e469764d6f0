"""A workload: the requests to tune for, and what the user's client sends with each."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput
from tuner.core.files import MAX_TEXT_BYTES, decode, read_text

BUNDLED = "(bundled)"
ANSWER_CAP = 512
BUNDLED_ANSWER_CAP = 64  # a made-up prompt doesn't earn a long wait


@dataclass(frozen=True)
class Request:
    prompt: str = field(repr=False)
    source: str

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.prompt.encode()).hexdigest()


@dataclass(frozen=True)
class Workload:
    requests: list[Request]
    client_options: dict[str, Any] = field(default_factory=dict)
    think: bool | None = None
    answer_tokens: int | None = None

    @property
    def bundled(self) -> bool:
        return self.requests[0].source == BUNDLED

    @property
    def answer_cap(self) -> int:
        return BUNDLED_ANSWER_CAP if self.bundled else ANSWER_CAP


def load_workload(
    prompt: str | None,
    prompt_files: Sequence[str | Path],
    client_options: Mapping[str, Any],
    think: bool | None,
    answer_tokens: int | None,
) -> Workload:
    if prompt == "-":
        prompt, prompt_files = None, ["-", *prompt_files]
    if prompt is not None:
        if not prompt.strip():
            raise BadInput("The prompt is empty. Give --prompt some text, or leave it out.")
        prompt = decode(prompt.encode(errors="surrogateescape"), "The prompt")
    if prompt_files:
        requests = [_from_file(path, prompt) for path in prompt_files]
    elif prompt is not None:
        requests = [Request(prompt, "(argument)")]
    else:
        text = (files("tuner.workload") / "demo_prompt.txt").read_text(encoding="utf-8")
        requests = [Request(text, BUNDLED)]
    return Workload(requests, dict(client_options), think, answer_tokens)


def _from_file(path: str | Path, lead: str | None) -> Request:
    if str(path) == "-":
        source = "(standard input)"
        text = decode(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "Standard input")
    else:
        source = str(Path(path).absolute())
        text = read_text(Path(path), "prompt file")
    if not text.strip():
        raise BadInput(f"The prompt file {path} is empty. Put the prompt in it.")
    text = text.replace("\r\n", "\n")
    return Request(f"{lead}\n\n{text}" if lead else text, source)
