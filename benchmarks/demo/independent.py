"""Times exported files with Ollama's own command line and client, and none of the tuner's code."""

import os
import random
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import geometric_mean

import ollama


@contextmanager
def serving(program: Path, modelfile: Path, settings: dict, home: Path) -> Iterator[ollama.Client]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": host} | settings
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": variables}
    home.mkdir()
    with subprocess.Popen([program, "serve"], **quiet) as server:
        try:
            client = ollama.Client(host, trust_env=False)
            while server.poll() is None:
                with suppress(ConnectionError):
                    client.list()
                    break
            subprocess.run([program, "create", "model", "-f", modelfile], check=True, **quiet)
            yield client
        finally:
            server.terminate()


def unload(client: ollama.Client) -> None:
    """This also empties the prefix cache."""
    client.generate("model", keep_alive=0)
    while client.ps().models:
        time.sleep(0.05)


def call_seconds(client: ollama.Client, prompt: str, tokens: int) -> float:
    client.generate("model", "Hello", options={"num_predict": 1})
    started = time.perf_counter()
    reply = client.generate("model", prompt, options={"num_predict": tokens, "temperature": 0})
    seconds = time.perf_counter() - started
    unload(client)
    return seconds + (tokens - reply.eval_count) * reply.eval_duration / reply.eval_count / 1e9


def seconds(
    program: Path, before: Path, out: Path, prompt: str, tokens: int, folder: Path, rounds: int
) -> tuple[float, float]:
    """Of a call before and after."""
    settings = dict(line.split("=", 1) for line in (out / "ollama.env").read_text().splitlines())
    with (
        serving(program, before, {}, folder / "before") as old,
        serving(program, out / "Modelfile", settings, folder / "after") as new,
    ):
        played = [
            {
                client: call_seconds(client, prompt, tokens)
                for client in random.sample([old, new], 2)
            }
            for _ in range(rounds)
        ]
    return geometric_mean(t[old] for t in played), geometric_mean(t[new] for t in played)
