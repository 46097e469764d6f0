"""`--concurrency auto` against a sweep over clients and slots, which has its own timer."""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import click
import ollama

import tuner
from benchmarks.demo.independent import serving, unload
from tests.support.chats import saved

COUNTS = 1, 2, 4, 8, 16
THINGS = ("harbour", "bridge", "train", "storm", "key", "fair", "garden", "letter")
PLACES = ("Oslo", "Lima", "Kyoto", "Cairo")


def requests(lines: int, tokens: int) -> list[dict]:
    draw = random.Random(0)

    def facts() -> str:
        return "".join(
            f"Box {draw.randrange(99)} weighs {draw.randrange(99)} kg. " for _ in range(lines)
        )

    return [
        {"prompt": f"{place}, a {thing}. {facts()}Write a long story about it."}
        | {"options": {"num_predict": tokens}}
        for place in PLACES
        for thing in THINGS
    ]


def tokens_a_second(client: ollama.Client, bodies: list[dict], clients: int) -> float:
    client.generate("model", "Hello", options={"num_predict": 1})
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        total = sum(pool.map(lambda body: client.generate("model", **body).eval_count, bodies))
    seconds = time.perf_counter() - started
    unload(client)
    return total / seconds


@click.command(help=__doc__)
@click.argument("gguf", type=click.Path(exists=True, path_type=Path))
@click.option("--ollama", "program", required=True, type=Path)
@click.option("--lines", default=0, help="Each prompt gets these many more sentences.")
@click.option("--tokens", default=48, help="The length of an answer.")
def main(gguf: Path, program: Path, lines: int, tokens: int) -> None:
    bodies = requests(lines, tokens)
    with tempfile.TemporaryDirectory() as name:
        (modelfile := Path(name, "Modelfile")).write_text(f'FROM "{gguf.absolute()}"\n')
        places = {"storage": Path(name, "studies.db"), "out": Path(name, "out")}
        file, started = saved(bodies, Path(name, "job.jsonl")), time.perf_counter()
        result = tuner.tune(
            model=modelfile, ollama=program, prompt_files=file, concurrency="auto", **places
        )
        took = time.perf_counter() - started
        click.echo(f"tune, in {took:.0f} s: {result.verdict}, {result.speedup}, {result.changes}")
        rates, started = {}, time.perf_counter()
        for slots in COUNTS:
            settings = {"OLLAMA_NUM_PARALLEL": str(slots)}
            with serving(program, modelfile, settings, Path(name, str(slots))) as client:
                for clients in (slots, 2 * slots):
                    rates[slots, clients] = tokens_a_second(client, bodies, clients)
        click.echo(f"The sweep, in {time.perf_counter() - started:.0f} s, by slots and clients:")
        click.echo({pair: round(rate / rates[1, 1], 2) for pair, rate in rates.items()})
        tuned = dict(line.split("=", 1) for line in (result.out / "ollama.env").read_text().split())
        with serving(program, result.out / "Modelfile", tuned, Path(name, "tuned")) as client:
            own = [tokens_a_second(client, bodies, result.winner.clients) for _ in range(2)]
        click.echo(f"The winner, by the same timer: {geometric_mean(own) / rates[1, 1]:.2f}×")


if __name__ == "__main__":
    main()
