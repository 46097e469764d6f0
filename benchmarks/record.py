"""What `tune record` adds to the first token on real Ollama, through three real clients."""

import random
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import click
import httpx

from tests.record import clients
from tests.support import real

TARGET_MS = 5
LARGE_BYTES = 400_000
RESAMPLES = 2000


@contextmanager
def recording(host: str, file: Path) -> Iterator[str]:
    command = real.command("record", "--host", host, "--port", 0, "-o", file)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as recorder:
        try:
            yield re.search(r"Recording on (\S+),", recorder.stderr.readline())[1]
        finally:
            recorder.send_signal(signal.SIGTERM)
            recorder.wait()


def first_token(client, messages: list) -> float:
    started = time.perf_counter()
    arrivals = [time.perf_counter() for event in client.stream(messages, 1) if client.text(event)]
    return arrivals[0] - started


def first_line(http: httpx.Client, body: bytes) -> float:
    started = time.perf_counter()
    with http.stream("POST", "/api/chat", content=body) as response:
        arrivals = [time.perf_counter() for _ in response.raise_for_status().iter_lines()]
    return arrivals[0] - started


def large_body() -> bytes:
    """Ollama parses the padding but gives none to the model, whose time would hide the rest."""
    turn = {"role": "user", "content": 'def f(x):\n    return "é" * x\n' * 30}
    body = {"model": clients.MODEL, "messages": [clients.QUESTION], "options": {"num_predict": 1}}
    count = LARGE_BYTES // len(httpx.Request("POST", "", json=turn).content)
    return httpx.Request("POST", "", json=body | {"padding": [turn] * count}).content


def compare(name: str, direct: Callable, recorded: Callable, pairs: int) -> bool:
    sides = [direct, recorded]
    timed = [{side: side() * 1000 for side in random.sample(sides, 2)} for _ in range(pairs + 3)]
    timed = timed[3:]  # these fill the cache and open the connections
    added = [pair[recorded] - pair[direct] for pair in timed]
    medians = [median(random.choices(added, k=pairs)) for _ in range(RESAMPLES)]
    low, *_, high = quantiles(medians, n=40)
    usual = median(pair[direct] for pair in timed)
    click.echo(f"| {name} | {usual:.1f} ms | {median(added):.1f} ms ({low:.1f}–{high:.1f}) |")
    return high < TARGET_MS


def compare_all(urls: list[str], pairs: int) -> Iterator[bool]:
    for kind in clients.CLIENTS:
        direct, recorded = map(kind, urls)
        call, _ = clients.converse(direct)
        messages = [clients.QUESTION, *direct.tool_turns(call)]
        sides = (partial(first_token, client, messages) for client in (direct, recorded))
        yield compare(f"`{kind.__name__.lower()}`", *sides, pairs)
    connections = (httpx.Client(base_url=url, trust_env=False, timeout=60) for url in urls)
    sides = (partial(first_line, http, large_body()) for http in connections)
    yield compare("A body of 400 kB", *sides, pairs)


@click.command(help=f"{__doc__} TUNER_TEST_OLLAMA chooses the program.")
@click.option("--pairs", default=100, show_default=True)
def main(pairs: int) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        real.users_server(Path(folder, "store"), Path(folder, "home")) as server,
        recording(server.host, Path(folder, "calls.jsonl")) as recorder,
    ):
        server.create(clients.MODEL, clients.modelfile(real.whole_gguf()))
        click.echo(f"Ollama {server.http.get('/api/version').json()['version']}, {pairs} pairs")
        click.echo("| Request | First token, direct | Added by the recorder |\n|---|---|---|")
        met = list(compare_all([f"http://{server.host}", recorder], pairs))
    if not all(met):
        raise click.ClickException(f"An interval reaches the target of {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
