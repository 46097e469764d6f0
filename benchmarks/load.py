"""Tune for four clients on real Ollama, then load the exported files without the tuner's code."""

import itertools
import math
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean, stdev

import click
import ollama

import tuner
from benchmarks.demo.independent import serving, unload

CLIENTS, REQUESTS, ANSWER_TOKENS = 4, 16, 32
ROUNDS, T_FOR_ROUNDS = 12, 2.201
TOPICS = ("a harbour", "an old bridge", "a night train", "the first snow", "a lost key", "a fair")
PROMPTS = [f"{topic.capitalize()} is the subject. Write a long story about it." for topic in TOPICS]


def tokens_a_second(client: ollama.Client) -> float:
    """Counted: all tokens, over the time from the first request to the last answer.

    The model is loaded for each count, as one load can be lastingly slower than the next.
    """

    def tokens(prompt: str) -> int:
        text = f"{random.randrange(10**8, 10**9)}\n{prompt}"
        return client.generate("model", text, options={"num_predict": ANSWER_TOKENS}).eval_count

    client.generate("model", "Hello", options={"num_predict": 1})
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        total = sum(pool.map(tokens, itertools.islice(itertools.cycle(PROMPTS), REQUESTS)))
    seconds = time.perf_counter() - started
    unload(client)
    return total / seconds


@click.command(help=__doc__)
@click.option("--model", required=True, help="A GGUF file or a safetensors folder.")
@click.option("--ollama", "program", required=True, type=Path)
def main(model: str, program: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "space.yaml").write_text("num_parallel: auto\n")
        (folder / "prompts").mkdir()
        for number, prompt in enumerate(PROMPTS):
            (folder / "prompts" / f"{number}.txt").write_text(prompt)
        result = tuner.tune(
            model=model,
            ollama=program,
            prompt_files=[folder / "prompts"],
            answer_tokens=ANSWER_TOKENS,
            concurrency=CLIENTS,
            objective="throughput",
            space=folder / "space.yaml",
            storage=folder / "studies.db",
            out=folder / "out",
        )
        click.echo(f"tune: {result.verdict}, {result.speedup}, {result.winner.config}")
        lines = (result.out / "ollama.env").read_text().splitlines()
        settings, modelfile = dict(line.split("=", 1) for line in lines), result.out / "Modelfile"
        with (
            serving(program, modelfile, {}, folder / "before") as before,
            serving(program, modelfile, settings, folder / "after") as after,
        ):
            rounds = [
                {client: tokens_a_second(client) for client in random.sample([before, after], 2)}
                for _ in range(ROUNDS)
            ]
    counted = [geometric_mean(rates[client] for rates in rounds) for client in (before, after)]
    reported = [side.metrics.throughput for side in (result.baseline, result.winner)]
    for source, (old, new) in {"tune": reported, "counted": counted}.items():
        click.echo(f"{source}: {old:.1f} to {new:.1f} tokens/s, {new / old:.2f}×")
    gains = [math.log(rates[after] / rates[before]) for rates in rounds]
    ratio, margin = counted[1] / counted[0], math.exp(T_FOR_ROUNDS * stdev(gains) / ROUNDS**0.5)
    click.echo(f"The counted gain's 95% interval is {ratio / margin:.2f}–{ratio * margin:.2f}.")


if __name__ == "__main__":
    main()
