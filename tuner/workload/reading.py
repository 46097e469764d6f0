"""From arguments, files and folders to a workload."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput
from tuner.core.units import show_bytes
from tuner.system.files import MAX_TEXT_BYTES, NotText, decode, read_text
from tuner.workload.lines import SUFFIXES, read_lines
from tuner.workload.reloads import for_model, with_load_options
from tuner.workload.request import Request
from tuner.workload.workload import BUNDLED, Workload

MAX_REQUESTS = 50_000
MAX_BYTES = 4 * MAX_TEXT_BYTES


def load_workload(
    prompt: str | None,
    prompt_files: Sequence[str | Path],
    client_options: Mapping[str, Any],
    think: bool | None,
    answer_tokens: int | None,
    clients: int = 1,
    *,
    model: str = "",
) -> Workload:
    """Where the requests name several models, `model` says whose they are to be."""
    if prompt == "-":
        prompt, prompt_files = None, ["-", *prompt_files]
    if prompt is not None:
        if not prompt.strip():
            raise BadInput("The prompt is empty. Give --prompt some text, or leave it out.")
        prompt = decode(prompt.encode(errors="surrogateescape"), "The prompt")
    skipped: list[str] = []
    if prompt_files:
        requests = _from_paths(prompt_files, prompt, skipped)
    elif prompt is not None:
        requests = [Request({"prompt": prompt}, "(argument)")]
    else:
        text = (files("tuner.workload") / "demo_prompt.txt").read_text(encoding="utf-8")
        requests = [Request({"prompt": text}, BUNDLED)]
    ours = for_model(requests, model)
    sent = with_load_options(client_options, ours)
    return Workload(ours, sent, think, answer_tokens, clients, skipped, recorded=requests)


def _from_paths(paths: Sequence[str | Path], lead: str | None, skipped: list[str]) -> list[Request]:
    requests, size = [], 0
    for path in paths:
        for request in _from_path(path, skipped):
            led = request.led_by(lead) if lead else request
            requests.append(led)
            size += led.size
            if len(requests) > MAX_REQUESTS or size > MAX_BYTES:
                raise BadInput(
                    f"With {path}, the workload is over {MAX_REQUESTS:,} requests or "
                    f"{show_bytes(MAX_BYTES)}. Give a sample of it; a few hundred are plenty."
                )
    return requests


def _from_path(given: str | Path, skipped: list[str]) -> Iterator[Request]:
    path, found = Path(given), False
    if str(given) == "-":
        text = decode(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "Standard input")
        requests = iter(_from_text(text, path, "(standard input)"))
    elif os.path.isdir(given):  # noqa: PTH112 - pathlib takes "" for ".", and raises for a long name
        requests = _from_folder(path, skipped)
    else:
        requests = iter(_from_text(read_text(path, "prompt file"), path, str(path.absolute())))
    for request in requests:
        found = True
        yield request
    if not found:
        raise BadInput(f"{given} is empty, or holds no text. Put the prompt in it.")


def _from_folder(folder: Path, skipped: list[str]) -> Iterator[Request]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            try:
                text = read_text(path, "prompt file") if path.is_file() else ""
            except NotText:
                text = ""
            if not (requests := _from_text(text, path, str(folder.absolute()))):
                skipped.append(str(path))
            yield from requests


def _from_text(text: str, path: Path, source: str) -> list[Request]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if path.suffix.lower() in SUFFIXES:
        return read_lines(text, str(path), source, MAX_REQUESTS)
    return [Request({"prompt": text}, source)] if text.strip() else []
