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
from tuner.core.metrics import OBJECTIVES, Metric
from tuner.core.requirement import Requirement
from tuner.core.units import parse_duration
from tuner.ollama.instructions import parameter_value
from tuner.search.samplers import SAMPLERS
from tuner.space.spec import Spec, load_spec
from tuner.study.identity import slug
from tuner.workload.reading import load_workload
from tuner.workload.workload import Workload

_RANGES: dict[str, tuple[int, float]] = {
    **dict.fromkeys(("trials", "answer_tokens"), (1, math.inf)),
    **dict.fromkeys(("min_context", "seed"), (0, math.inf)),
    **dict.fromkeys(("concurrency", "workers"), (1, 256)),
}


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
    objective: str = "latency"
    concurrency: int = 1
    require: Sequence[str] = ()
    space: str | Path = "default"
    trials: int = 50
    timeout: str | float | None = None
    workers: int = 1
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
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            optional = name == "answer_tokens" and value is None
            if not optional and (type(value) is not int or not least <= value <= most):
                option = "--" + name.replace("_", "-")
                bounds = f"from {least} up" + (f" to {most}" if most < math.inf else "")
                raise BadInput(f"{option} takes a whole number {bounds}, not {value!r}.")
        self.metric()
        if self.workers > 1 and self.host is not None:
            raise BadInput(
                "Workers on one server would spoil each other's timings. Drop --workers."
            )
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

    def metric(self) -> Metric:
        name = str(self.objective).lower().replace("_", "-")
        if name not in OBJECTIVES:
            raise BadInput(
                f"There is no objective {self.objective}.{did_you_mean(name, OBJECTIVES)} "
                f"Choose one of {', '.join(OBJECTIVES)}."
            )
        return OBJECTIVES[name]

    def spec(self) -> Spec:
        spec = load_spec(self.space)
        return {"num_parallel": "auto", **spec} if self.concurrency > 1 else spec

    def folder(self, study: str) -> Path:
        return Path(self.out or Path("tuned") / slug(study, 200)).expanduser().absolute()

    def limits(self) -> Limits:
        texts = [self.require] if isinstance(self.require, str) else self.require
        required = tuple(sorted({Requirement.parse(str(text)) for text in texts}, key=str))
        check = hashlib.sha256(self.check.encode()).hexdigest()[:16] if self.check else ""
        if self.max_drift is None or str(self.max_drift).lower() == "off":
            return Limits(None, check, required)
        try:
            limit = float(self.max_drift)
        except ValueError:
            limit = math.nan
        if not 0 <= limit < math.inf:
            raise BadInput(
                f"--max-drift takes a number such as {DEFAULT_MAX_DRIFT}, or `off`, "
                f"not {self.max_drift!r}."
            )
        return Limits(limit, check, required)

    def seconds(self) -> float | None:
        seconds = parse_duration(self.timeout) if isinstance(self.timeout, str) else self.timeout
        if seconds is not None and not seconds > 0:
            raise BadInput("--timeout leaves no time. Give a duration such as 30m.")
        return seconds

    def workload(self) -> Workload:
        files = self.prompt_files
        files = [files] if isinstance(files, str | Path) else files
        sent = {n.lower(): _client_option(n.lower(), v) for n, v in self.client_options.items()}
        return load_workload(
            self.prompt, files, sent, self.think, self.answer_tokens, self.concurrency
        )


def _client_option(name: str, value: object) -> object:
    try:
        if name == "stop":
            return list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
        return parameter_value(name, str(value))
    except ValueError as error:
        raise BadInput(f"--client-option: {error}") from None
