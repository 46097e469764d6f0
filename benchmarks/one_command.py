"""One `tune` without a budget on real Ollama, and an independent timing of what it exports."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from benchmarks.demo import independent


@click.command(help=__doc__)
@click.option("--ollama", "program", type=Path, required=True)
@click.option("--weights", type=Path, required=True, help="A GGUF file.")
@click.option("--parameter", "parameters", multiple=True, help='Such as "num_batch 2".')
@click.option("--prompt-file", type=Path, required=True)
@click.option("--answer-tokens", default=32)
@click.option("--rounds", default=4, help="Of the independent timing.")
@click.option("--against-defaults", is_flag=True, help="Also time the winner against no settings.")
def main(
    program: Path,
    weights: Path,
    parameters: tuple[str, ...],
    prompt_file: Path,
    answer_tokens: int,
    rounds: int,
    against_defaults: bool,
) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        modelfile, out = folder / "Modelfile", folder / "out"
        lines = [f'FROM "{weights.absolute()}"', *(f"PARAMETER {line}" for line in parameters)]
        modelfile.write_text("\n".join(lines) + "\n")
        tune, storage = [sys.executable, "-m", "tuner"], ["--storage", folder / "studies.db"]
        options = ["--model", modelfile, "--ollama", program, "--prompt-file", prompt_file]
        options += ["--answer-tokens", str(answer_tokens), "--out", out, "--no-pull"]
        started = time.monotonic()
        subprocess.run([*tune, *options, *storage], check=True)
        took = time.monotonic() - started
        result = json.loads(subprocess.check_output([*tune, "show", "--json", *storage]))
        before = after = result["baseline"]["seconds"]
        if result["changes"]:
            prompt = prompt_file.read_text()
            before, after = independent.seconds(
                program, modelfile, out, prompt, answer_tokens, folder, rounds
            )
            if against_defaults:
                modelfile.write_text(lines[0])
                (again := folder / "again").mkdir()
                plain, tuned = independent.seconds(
                    program, modelfile, out, prompt, answer_tokens, again, 2 * rounds
                )
                click.echo(f"The winner takes {tuned / plain:.2f} of the time of the defaults.")
    click.echo(
        f"Took {took:.0f} s, which is {took / before:.1f} calls of {before:.1f} s. "
        f"{result['verdict']}: reported {result['speedup']}, independently {before / after:.2f}."
    )


if __name__ == "__main__":
    main()
