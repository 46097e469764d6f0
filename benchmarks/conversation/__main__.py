"""A recorded chat on real Ollama: the tuner's figures beside those of the application itself."""

import json
import os
import random
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean, median

import click
import ollama

from benchmarks.conversation.application import Application
from benchmarks.demo.independent import serving
from benchmarks.record import recording
from tests.support import chats, real
from tuner.commands.steps.server_setup import private_ollama
from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.measure.calibration import calibrate
from tuner.measure.trial_runner import TrialRunner
from tuner.workload.reading import load_workload


@dataclass(frozen=True)
class Scene:
    folder: Path
    modelfile: Path
    client: ollama.Client

    @property
    def host(self) -> str:
        return str(self.client._client.base_url)

    def record(self, application: Application) -> Path:
        file = Path(tempfile.mkdtemp(dir=self.folder), "calls.jsonl")
        with recording(self.host, file) as url:
            application.run(ollama.Client(url, trust_env=False))
        application.run_afresh(self.client)
        return file


@contextmanager
def scene(settings: dict[str, str]) -> Iterator[Scene]:
    with tempfile.TemporaryDirectory() as folder:
        modelfile = Path(folder, "Modelfile")
        modelfile.write_text(f'FROM "{real.whole_gguf()}"\nTEMPLATE """{chats.TEMPLATE}"""\n')
        with serving(real.program(), modelfile, settings, Path(folder, "home")) as client:
            yield Scene(Path(folder), modelfile, client)


def tune(*arguments: object, **options: object) -> dict:
    """Its progress is shown."""
    ended = subprocess.run(real.command(*arguments, "--json"), stdout=subprocess.PIPE, **options)
    return json.loads(ended.stdout)


@click.group(help=f"{__doc__} TUNER_TEST_OLLAMA chooses the program.")
def main() -> None:
    pass


@main.command(help="Each turn's time, as a sample of confirmation has it.")
@click.option("--rounds", default=9, show_default=True)
def turns(rounds: int) -> None:
    application = Application()
    with scene({}) as here:
        workload = load_workload(None, [here.record(application)], {}, None, None)
        arguments = real.program(), str(here.modelfile), workload, Progress(), Deadline()
        with private_ollama(*arguments) as setup:
            found = calibrate(setup.server, setup.server.own_config(["num_ctx"]), 0, Progress())
            measure = TrialRunner(setup.server, found.profile, found.baseline, [])
            ours, theirs = [], []
            for _ in range(rounds):
                ours.append(measure(found.baseline, whole_answer=True).sample.latencies)
                setup.server.release()
                theirs.append(application.run_afresh(here.client))
    click.echo("| Turn | `tune` | The application | Ratio |\n|---|---|---|---|")
    for turn in range(len(ours[0])):
        one, other = (median(times[turn] for times in side) for side in (ours, theirs))
        click.echo(f"| {turn + 1} | {one:.2f} s | {other:.2f} s | {one / other:.2f} |")


@main.command(help="A default run, for a chat with side calls on a server with no cache in RAM.")
@click.option("--rounds", default=5, show_default=True)
def gain(rounds: int) -> None:
    application, settings = Application(side_calls=True), {"LLAMA_ARG_CACHE_RAM": "0"}
    with scene(settings) as here:
        call = "--model", here.modelfile, "--prompt-file", here.record(application)
        where = "--ollama", real.program(), "--out", (out := here.folder / "out")
        result = tune(*call, *where, cwd=here.folder, env=os.environ | settings)
        click.echo(f"{result['verdict']}: {result['speedup']}, {result['changes']}")
        tuned = dict(line.split("=", 1) for line in (out / "ollama.env").read_text().splitlines())
        with serving(real.program(), out / "Modelfile", tuned, here.folder / "after") as after:
            sides = [here.client, after]
            waits = [
                {side: fmean(application.run_afresh(side)) for side in random.sample(sides, 2)}
                for _ in range(rounds)
            ]
        ratio = geometric_mean(wait[here.client] / wait[after] for wait in waits)
        click.echo(f"The application itself: {ratio:.2f}×")


@main.command(help="What `diagnose` finds in a healthy chat, and in three that break the cache.")
def breaks() -> None:
    with scene({}) as here:
        for faults in {}, {"clock": True}, {"tool_orders": 6}, {"tool_orders": 2}:
            application = Application(**faults)
            call = "--model", "model", "--prompt-file", here.record(application)
            findings = tune("diagnose", "--host", here.host, *call)["findings"]
            later_turns = median(application.run_afresh(here.client)[1:])
            click.echo(f"{application} waits {later_turns:.2f} s for a later turn: {findings}")


if __name__ == "__main__":
    main()
