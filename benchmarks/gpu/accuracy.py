"""The estimates against published figures: python -m benchmarks.gpu.accuracy"""

import csv
from dataclasses import astuple, dataclass, fields, replace
from functools import cache
from pathlib import Path

import numpy as np

from tuner.core.quantization import canonical
from tuner.core.sizing import GIB, LLAMA_RUNNER, MIB, OLLAMA_ENGINE, Shape
from tuner.estimate import weights
from tuner.estimate.cards import described
from tuner.estimate.memory import Settings, cache_by_layer, compute_bytes
from tuner.estimate.models import MODELS, find_model
from tuner.estimate.placement import Placement, PlacementRequest, place
from tuner.estimate.speed import Constants, speed

FITTED = {
    "answer": ("gddr", "hbm", "cache", "layer_seconds"),
    "prompt": ("arithmetic", "scores", "unpacking"),
}
OVERLAPS = (0.5, 0.6, 0.7, 0.8, 0.9)
_NOTHING = Constants(*[0] * len(fields(Constants)))
_UNITS = {"GB": 1e9, "GiB": GIB, "MiB": MIB}
_SHAPES = MODELS | {
    "deepseek-671b-2024": replace(MODELS["deepseek-r1:671b"], caches_latent=False),
    "deepseek-v2:16b": Shape("deepseek2", 27, 2048, 16, 16, 192, 128, 10944, 102400, 163840),
    "gemma4:e4b": replace(
        Shape("gemma4", 42, 2560, 8, 2, 512, 512, 10240, 262144, 131072),
        window=512,
        full_every=6,
        window_head_length=256,
        shared_cache_layers=18,
    ),
}


def rows(name: str) -> list[dict[str, str]]:
    lines = Path(__file__).with_name(f"published-{name}.csv").read_text().splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


@dataclass(frozen=True, eq=False)
class Run:
    series: str
    gpu: str
    phase: str
    placement: Placement
    tokens: int
    rate: float

    @cache  # noqa: B019 - the runs live as long as the program
    def share(self, constants: Constants) -> float:
        """The estimated time over the published one."""
        if self.phase == "answer":
            return speed(self.placement, 1, self.tokens, None, constants).token_seconds * self.rate
        seconds = speed(self.placement, self.tokens, 0, None, constants).prompt_seconds
        return seconds * self.rate / self.tokens


@cache
def runs(series: str, phase: str) -> list[Run]:
    found = []
    for row in rows("speeds"):
        shape = MODELS[find_model(row["model"])]
        placement = place(
            shape,
            weights.from_shape(shape, canonical(row["quantization"])),
            Settings(8192, flash_attention=row["flash"] == "1"),
            described(f"{row['count']}x{row['gpu']}"),
            PlacementRequest(layers=shape.layers + 1, spread=True),
        )
        for pair in row[phase].split() if row["series"] == series else []:
            tokens, rate = pair.split(":")
            found.append(Run(series, row["gpu"], phase, placement, int(tokens), float(rate)))
    return found


def fit(phase: str, without: str = "") -> Constants:
    """Least squares on relative time, with no constant below zero."""
    fits, training = [], [run for run in runs("2024", phase) if run.gpu != without]
    start = _NOTHING if phase == "answer" else fit("answer", without)
    for overlap in OVERLAPS if phase == "prompt" else OVERLAPS[:1]:
        base, names = replace(start, overlap=overlap), list(FITTED[phase])
        while True:
            terms = np.array([[r.share(replace(base, **{n: 1})) for n in names] for r in training])
            values = np.linalg.lstsq(terms, np.ones(len(training)))[0]
            if values.min() >= 0:
                break
            del names[values.argmin()]
        fitted = replace(base, **dict(zip(names, map(float, values), strict=True)))
        fits.append((((terms @ values - 1) ** 2).sum(), astuple(fitted)))
    return Constants(*min(fits)[1])


def left_out_errors(phase: str) -> dict[str, list[float]]:
    """Errors in speed on each GPU type of the 2024 series, with constants from the others."""
    everything, errors = runs("2024", phase), {}
    for gpu in dict.fromkeys(run.gpu for run in everything):
        constants = fit(phase, without=gpu)
        errors[gpu] = [abs(1 / r.share(constants) - 1) for r in everything if r.gpu == gpu]
    return errors


def scoreboard(phase: str) -> tuple[float, list[float]]:
    """How much faster the later series is than estimated, and what error is left after that."""
    shares = np.array([run.share(Constants()) for run in runs("scoreboard", phase)])
    return float(np.median(shares)), list(abs(np.median(shares) / shares - 1))


def memory_rows() -> list[tuple[dict[str, str], float, float, float]]:
    """Each row, with its cache, our cache, and our compute buffer."""
    found = []
    for row in rows("memory"):
        shape, slots = _SHAPES[row["model"]], int(row["slots"])
        engine = OLLAMA_ENGINE if shape.architecture in ("gptoss", "gemma3") else LLAMA_RUNNER
        context = int(row["cells"]) // slots
        settings = Settings(context, 512, slots, row["cache_type"], row["flash"] == "1", engine)
        size, unit = row["cache"].split()
        ours = sum(cache_by_layer(shape, settings))
        if unit == "GiB":
            ours = round(ours / GIB, 1) * GIB  # as the log rounds it
        compute = compute_bytes(shape, settings, int(row["cards"]))
        found.append((row, float(size) * _UNITS[unit], ours, compute))
    return found


def size_errors() -> list[float]:
    return [
        weights.from_shape(MODELS[find_model(row["model"])], canonical(row["quantization"])).total
        / (float(row["size"]) * _UNITS[row["unit"]])
        - 1
        for row in rows("sizes")
    ]


def main() -> None:
    print("KV cache and compute buffer in MiB: published, estimated")
    for row, theirs, ours, compute in memory_rows():
        buffer = f"{float(row['compute']):6.0f} {compute / MIB:6.0f}" if row["compute"] else ""
        sizes = f"{theirs / MIB:6.0f} {ours / MIB:6.0f} {ours / theirs - 1:+7.1%}"
        print(f"  {row['id']:26} {row['kind']:9} {sizes}  {buffer}")
    sizes = np.abs(size_errors())
    print(f"{len(sizes)} file sizes: median error {np.median(sizes):.1%}, worst {sizes.max():.1%}")
    for phase, names in FITTED.items():
        errors = left_out_errors(phase)
        pooled = np.concatenate(list(errors.values()))
        print(
            f"\n{phase} speed, {len(pooled)} figures of 2024, each GPU type left out in turn: "
            f"median error {np.median(pooled):.1%}, "
            f"nine in ten within {np.quantile(pooled, 0.9):.0%}"
        )
        print("  " + ", ".join(f"{gpu} {np.median(e):.0%}" for gpu, e in errors.items()))
        factor, left = scoreboard(phase)
        print(f"  scoreboard: factor {factor:.2f}, then median error {np.median(left):.1%}")
        constants = fit(phase)
        shown = [*names, "overlap"] if phase == "prompt" else names
        print("  fitted on all: " + ", ".join(f"{n} {getattr(constants, n):.3g}" for n in shown))


if __name__ == "__main__":
    main()
