"""The drift guard beside `llama-perplexity --kl-divergence`, on the same weights and text."""

import re
import subprocess
import tempfile
from pathlib import Path

import click
import numpy as np

from tests.support import derived
from tuner.commands.steps.server_setup import ALWAYS_KNOWN, private_ollama
from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.knobs.config import describe
from tuner.measure.calibration import calibrate
from tuner.quality.drift import DriftMeter
from tuner.workload.reading import load_workload

POSITIONS = 128
CHANGES = [
    {},
    {"flash_attention": False},
    {"kv_cache_type": "q8_0"},
    {"quantization": "q8_0"},
    {"quantization": "q8_0", "kv_cache_type": "q8_0"},
    {"quantization": "q4_K_M"},
    {"quantization": "q4_K_S"},
    {"kv_cache_type": "q4_0"},
    {"quantization": "q4_K_M", "kv_cache_type": "q4_0"},
    {"quantization": "q2_K"},
]
DAMAGES = {
    "a zeroed layer": derived.with_zeroed_layer,
    "shuffled embeddings": derived.with_shuffled_embeddings,
}


@click.command(help=__doc__)
@click.option("--perplexity", required=True, help="The path of llama-perplexity.")
@click.option("--model", help="An F16 model.")
@click.option("--ollama")
def main(perplexity: str, model: str | None, ollama: str | None) -> None:
    workload = load_workload(None, [], {}, None, None)
    with (
        private_ollama(ollama, model, workload, Progress(), Deadline()) as setup,
        tempfile.TemporaryDirectory() as folder,
    ):
        server = setup.server
        found = calibrate(
            server, server.own_config([*ALWAYS_KNOWN, "kv_cache_type"]), 0, Progress()
        )
        reference = found.baseline | {"flash_attention": True, "kv_cache_type": "f16"}
        meter = DriftMeter(server, reference, found.profile)
        meter.prepare(POSITIONS)
        server.loaded = None  # so that the reference meets itself after a fresh load
        Path(folder, "text").write_text(meter._texts[0].whole)

        def llama(config: dict, *flags: str) -> str:
            command = [perplexity, "-m", server.variants.get(config["quantization"]).weights.path]
            command += ["-f", f"{folder}/text", "--kl-divergence-base", f"{folder}/logits"]
            command += ["-ctk", config["kv_cache_type"], "-ctv", config["kv_cache_type"]]
            command += ["-fa", "on" if config["flash_attention"] else "off", "-c", "320", *flags]
            return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

        llama(reference)
        click.echo("| Against F16 | Drift | Same top token | llama-perplexity |\n|---|---|---|---|")
        pairs = []
        rows = {describe(changes) or "itself": changes for changes in CHANGES}
        for name, damage in DAMAGES.items():
            file = str(damage(server.variants.model.weights.path, Path(folder, f"{name}.gguf")))
            server.variants.admit(file)
            rows[name] = {"quantization": file}
        for name, changes in rows.items():
            drift = meter.measure(reference | changes, POSITIONS)
            output = llama(reference | changes, "--kl-divergence")
            theirs = float(re.search(r"Mean +KLD: +(\S+)", output)[1])
            pairs.append((drift.mean_kl, theirs))
            click.echo(
                f"| {name} | {drift.mean_kl:.4f} | {drift.same_top_token:.0%} | {theirs:.4f} |"
            )
    ranks = np.argsort(np.argsort(pairs, axis=0), axis=0)
    click.echo(f"Rank correlation: {np.corrcoef(ranks.T)[0, 1]:.2f}")


if __name__ == "__main__":
    main()
