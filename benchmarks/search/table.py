"""A landscape from a table of speeds, with one row for each configuration.

The first row is the user's own, and a row without speeds didn't fit. `drift` is the divergence
from the unquantized weights. Every column but the sizes and speeds is a knob.
"""

import csv
import math
import random
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.search.landscape import Landscape, Point, record_of
from tuner.core.outcome import Drift, Status
from tuner.core.profile import WorkloadProfile
from tuner.core.values import Config, Value
from tuner.knobs import ENV_PREFIX, KNOBS, knob
from tuner.knobs import config as configs
from tuner.quality.guard import MIN_POSITIONS
from tuner.search.priors import InformedPriors
from tuner.space.space import Space

NOISE, LOAD_SECONDS = 0.03, 5.0
FOLDER = Path(__file__).with_name("tables")
_PROMPT_TOKENS = {"rtx4070": 4096, "rtx3050": 4096, "radeon8060s": 512, "strix": 1024}
_FIGURES = ("weights_gib", "drift", "prompt_tps", "answer_tps")


@dataclass(frozen=True)
class _Rows(Space):
    """A table need not have every combination of its values."""

    rows: dict[str, Config] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.rows)

    def configs(self):
        return iter(self.rows.values())

    def complete(self, chosen: Config) -> Config:
        return self.baseline | chosen

    def can_run(self, config: Config) -> bool:
        return configs.key(config) in self.rows


@dataclass(frozen=True)
class _BySize(InformedPriors):
    """The tuner knows the size of weights by their type, and a table's labels name no type."""

    sizes: dict[Value, float] = field(default_factory=dict)  # against the user's own

    def log_times(self, config: Config) -> tuple[float, float]:
        prompt, answer = super().log_times(config | {"quantization": ""})
        return prompt, answer + 0.25 * self.log_size(config["quantization"])

    def log_size(self, quantization: str) -> float:
        return math.log(self.sizes[quantization])


def kept() -> list[tuple[Path, int, int]]:
    """Each table in the folder, with the tokens that it was timed with."""
    paths = sorted(FOLDER.glob("*.csv"))
    return [(path, _PROMPT_TOKENS[path.name.partition("-")[0]], 128) for path in paths]


def read(path: Path, prompt_tokens: int, answer_tokens: int) -> Landscape:
    with path.open(encoding="utf-8-sig", newline="") as file:
        table = [(_config(row), row) for row in csv.DictReader(file)]
    baseline, own = table[0]
    choices = {name: list(dict.fromkeys(c[name] for c, _ in table)) for name in baseline}
    choices = {name: values for name, values in choices.items() if len(values) > 1}
    layers = max(int(config.get("num_gpu") or 1) for config, _ in table)
    rows = {configs.key(config): config for config, _ in table}
    space = _Rows(choices, {}, baseline, {}, placed=layers, rows=rows)
    points, drifts, sizes = {}, {}, {}
    for config, row in table:
        point = Point(Status.OUT_OF_MEMORY, LOAD_SECONDS)
        if row["prompt_tps"] and row["answer_tps"]:
            prompt, token = prompt_tokens / float(row["prompt_tps"]), 1 / float(row["answer_tps"])
            point = Point(Status.MEASURED, LOAD_SECONDS, prompt, token)
            added = max(float(row.get("drift") or 0) - float(own.get("drift") or 0), 0)
            seconds = LOAD_SECONDS + prompt + MIN_POSITIONS * token
            lossy = configs.key(configs.lossy_changes(config, baseline))
            drifts.setdefault(lossy, (Drift([added] * MIN_POSITIONS, 1, exhausted=True), seconds))
        points[space.identity(config)] = point
        sizes[config["quantization"]] = float(row.get("weights_gib") or 1) / float(
            own.get("weights_gib") or 1
        )
    first = points[space.identity(baseline)]
    call = first.prompt + first.token * (answer_tokens - 1)
    profile = WorkloadProfile([prompt_tokens], answer_tokens, prompt_tokens + answer_tokens, call)
    header = {"model": path.stem, "layers": layers, "ollama": "", "machine": "", "cores": 0}
    record, draws = record_of(space, profile, header), random.Random(0)
    noise = [(draws.gauss(0, NOISE), draws.gauss(0, NOISE)) for _ in range(5000)]
    return Landscape(path.stem, record, points, drifts, 0, {}, noise, 0, _BySize(record, sizes))


def _config(row: dict[str, str]) -> Config:
    config: Config = {"quantization": "own"}
    for column, text in row.items():
        if column not in _FIGURES:
            name = column if column in KNOBS else ENV_PREFIX + column.removeprefix(ENV_PREFIX)
            config[name] = _value(knob(name).type, text.strip())
    return config


def _value(kind: type, text: str) -> Value:
    if not text:
        return None
    return text.lower() in ("1", "on", "true", "yes") if kind is bool else kind(text)
