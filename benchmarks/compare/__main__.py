"""`tune compare` against a plain loop with its own timer and scorer, on real Ollama."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import httpx

from benchmarks.compare import tasks
from tuner.core.deadline import Deadline
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess


def right(expected: object, message: dict) -> tuple[int, int]:
    """It shares no code with the tuner, and knows only these three tasks."""

    def plain(value: object) -> object:
        try:
            return float(value)
        except (TypeError, ValueError):
            return str(value).strip().lower()

    if isinstance(expected, str):
        return int(plain(message["content"]) == expected), 1
    if "arguments" in expected:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        given = {"tool": calls[0]["name"], **calls[0]["arguments"]} if len(calls) == 1 else {}
        given = given if given.get("tool") == expected["name"] else {}
        expected = {"tool": expected["name"], **expected["arguments"]}
    else:
        try:
            given = json.loads(message["content"])
        except ValueError:
            given = {}
    return sum(plain(given.get(key)) == plain(expected[key]) for key in expected), len(expected)


def plain_loop(program: Path, store: Path, models: tuple[str, ...], bodies: list[dict]) -> dict:
    """Each model's mean seconds, and its marks by line."""
    found = {}
    with (
        tempfile.TemporaryDirectory() as home,
        ServerProcess(LocalLauncher(program), store, Path(home), Deadline()) as server,
    ):
        server.start({})
        address = f"http://{server.environment['OLLAMA_HOST']}"
        with httpx.Client(base_url=address, timeout=None, trust_env=False) as client:
            for model in models:
                client.post("/api/generate", json={"model": model})
                marks, started = [], time.perf_counter()
                for body in bodies:
                    sent = {key: value for key, value in body.items() if key != "expected"}
                    options = {"temperature": 0, "num_predict": 256}
                    sent |= {"model": model, "stream": False, "options": options}
                    reply = client.post("/api/chat", json=sent).json()
                    marks.append(right(body["expected"], reply.get("message", {"content": ""})))
                found[model] = (time.perf_counter() - started) / len(bodies), marks
                client.post("/api/generate", json={"model": model, "keep_alive": 0})
    return found


def compared(program: Path, store: Path, models: tuple[str, ...], file: Path, *more: str) -> dict:
    command = [sys.executable, "-m", "tuner", "compare", "--json", "--ollama", program, *more]
    command += ["--prompt-file", file, "--storage", file.with_name(f"{len(more)}.db")]
    command += [word for model in models for word in ("--model", model)]
    variables = os.environ | {"OLLAMA_MODELS": str(store)}
    started = time.perf_counter()
    ended = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True)
    return json.loads(ended.stdout) | {"took": time.perf_counter() - started}


@click.command(help=__doc__)
@click.argument("task", type=click.Choice(list(tasks.TASKS)))
@click.argument("models", nargs=-1, required=True)
@click.option("--ollama", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--store", type=click.Path(exists=True, path_type=Path), required=True)
def main(task: str, models: tuple[str, ...], ollama: Path, store: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bodies = tasks.write(task, file := Path(folder, f"{task}.jsonl"))
        usual = compared(ollama, store, models, file)
        started = time.perf_counter()
        loop = plain_loop(ollama, store, models, bodies)
        took = time.perf_counter() - started
        full = compared(ollama, store, models, file, "--in-full")
    print("| Model | Asked | Seconds | In full | Loop | Right | In full | Loop |")
    print("|---" * 8 + "|")
    for row, whole in zip(usual["models"], full["models"], strict=True):
        seconds, marks = loop[row["name"]]
        counts = f"{row['right']} of {row['of']} | {whole['right']} | {sum(r for r, _ in marks)}"
        times = f"{row['seconds']:.2f} | {whole['seconds']:.2f} | {seconds:.2f}"
        print(f"| {row['name']} | {row['requests']} | {times} | {counts} |")
    scores = {model: sum(r for r, _ in marks) for model, (_, marks) in loop.items()}
    choice = min((m for m in models if scores[m] >= scores[models[0]]), key=lambda m: loop[m][0])
    print(f"compare: {usual['best']} ({usual['speedup']}) in {usual['took']:.0f} s")
    print(f"in full: {full['best']} in {full['took']:.0f} s; the loop: {choice} in {took:.0f} s")


if __name__ == "__main__":
    main()
