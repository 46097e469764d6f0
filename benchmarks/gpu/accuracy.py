"""The sizes against published ones: python -m benchmarks.gpu.accuracy"""

import csv
from dataclasses import replace
from pathlib import Path

import numpy as np

from tuner.core.quantization import canonical
from tuner.core.sizing import GIB, LLAMA_RUNNER, MIB, OLLAMA_ENGINE
from tuner.estimate import weights
from tuner.estimate.memory import Settings, cache_by_layer, compute_bytes
from tuner.estimate.models import KNOWN, MODELS, find_model

_UNITS = {"GB": 1e9, "GiB": GIB, "MiB": MIB}
_SHAPES = MODELS | {
    "deepseek-671b-2024": replace(MODELS["deepseek-r1:671b"], caches_latent=False),
    "deepseek-v2:16b": replace(MODELS["deepseek-v2:16b"], caches_latent=False),
}


def rows(name: str) -> list[dict[str, str]]:
    lines = Path(__file__).with_name(f"published-{name}.csv").read_text().splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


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


def load_errors() -> dict[str, float]:
    """Of all that a load puts on the GPUs, where a log has the weights and both buffers."""
    found = {}
    for row, theirs, ours, compute in memory_rows():
        if row["weights"]:
            quantization, mib = row["weights"].split()
            sizes, cards = (
                weights.from_shape(_SHAPES[row["model"]], quantization),
                int(row["cards"]),
            )
            logged = theirs + (float(mib) + cards * float(row["compute"])) * MIB
            found[row["id"]] = (
                sum(sizes.layers) + sizes.output + ours + cards * compute
            ) / logged - 1
    return found


def tag_errors() -> dict[str, float]:
    """Sizes from the shape alone, against those that Ollama's library lists."""
    found = {}
    for name, known in KNOWN.items():
        if known.listed_gb:
            derived = weights.from_shape(known.shape, known.quantization)
            size = weights.with_whole_tables(known.shape, derived).total
            found[name] = size / 1e9 / known.listed_gb - 1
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
    tags = np.abs(list(tag_errors().values()))
    print(f"{len(tags)} tags: median error {np.median(tags):.1%}, {sum(tags > 0.1)} beyond 10%")
    for name, error in load_errors().items():
        print(f"All on the GPUs in {name}: {error:+.1%}")


if __name__ == "__main__":
    main()
