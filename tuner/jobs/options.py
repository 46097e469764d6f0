"""What a tuning run takes, checked before any long work."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput, did_you_mean
from tuner.core.evidence import DEFAULT_MAX_DRIFT, Limits
from tuner.core.files import DEFAULT_STORAGE
from tuner.core.units import parse_duration
from tuner.ollama.instructions import parameter_value
from tuner.search.samplers import SAMPLERS
from tuner.workload.workload import Workload, load_workload


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `tuner.tune`, which are the options of `tune run`."""

    model: str | Path | None = None
    prompt: str | None = None
    prompt_files: Sequence[str | Path] = ()
    answer_tokens: int | None = None
    client_options: Mapping[str, Any] = field(default_factory=dict)
    think: bool | None = None
    server_changes: bool = True
    min_context: int = 0
    space: str | Path = "default"
    trials: int = 50
    timeout: str | float | None = None
    seed: int = 0
    sampler: str = "guided"
    max_drift: float | str | None = DEFAULT_MAX_DRIFT
    check: str | None = None
    pull: bool | None = None
    unload: bool = False
    study: str | None = None
    storage: str | Path = DEFAULT_STORAGE
    out: str | Path | None = None
    keep_text: bool = False
    ollama: str | Path | None = None
    host: str | None = None
    serve_command: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("trials", 1), ("answer_tokens", 1), ("min_context", 0), ("seed", 0)):
            value = getattr(self, name)
            optional = name == "answer_tokens" and value is None
            if not optional and (type(value) is not int or value < least):
                option = "--" + name.replace("_", "-")
                raise BadInput(f"{option} takes a whole number from {least} up, not {value!r}.")
        if self.sampler not in SAMPLERS:
            raise BadInput(
                f"There is no sampler {self.sampler}.{did_you_mean(self.sampler, SAMPLERS)} "
                f"Choose one of {', '.join(SAMPLERS)}."
            )
        if sum(way is not None for way in (self.ollama, self.host, self.serve_command)) > 1:
            raise BadInput("Give only one of --ollama, --host and --serve-command.")
        texts = {
            "--study": self.study,
            "--check": self.check,
            "--serve-command": self.serve_command,
        }
        for option, text in texts.items():
            if text is not None and not text.strip():
                raise BadInput(f"{option} is empty. Give it a value, or leave it out.")
        if self.study and (len(self.study) > 200 or not self.study.isprintable()):
            raise BadInput("--study takes one line of at most 200 characters. Shorten it.")

    def limits(self) -> Limits:
        check = hashlib.sha256(self.check.encode()).hexdigest()[:16] if self.check else ""
        if self.max_drift is None or str(self.max_drift).lower() == "off":
            return Limits(None, check)
        try:
            limit = float(self.max_drift)
        except ValueError:
            limit = math.nan
        if not 0 <= limit < math.inf:
            raise BadInput(
                f"--max-drift takes a number such as {DEFAULT_MAX_DRIFT}, or `off`, "
                f"not {self.max_drift!r}."
            )
        return Limits(limit, check)

    def seconds(self) -> float | None:
        seconds = parse_duration(self.timeout) if isinstance(self.timeout, str) else self.timeout
        if seconds is not None and not seconds > 0:
            raise BadInput("--timeout leaves no time. Give a duration such as 30m.")
        return seconds

    def workload(self) -> Workload:
        files = self.prompt_files
        files = [files] if isinstance(files, str | Path) else files
        sent = {name: _client_option(name, value) for name, value in self.client_options.items()}
        return load_workload(self.prompt, files, sent, self.think, self.answer_tokens)


def _client_option(name: str, value: object) -> object:
    try:
        if name == "stop":
            return list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
        return parameter_value(name, str(value))
    except ValueError as error:
        raise BadInput(f"--client-option: {error}") from None
