"""One study by one worker and by eight, on real PostgreSQL with stand-in servers."""

import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from tests import standin
from tests.support import real
from tests.support.postgres import postgres
from tuner.study.storage import Storage

MODEL = "llama3.1:8b"


def study(folder: Path, url: str, workers: int, trials: int, speed: float) -> tuple[float, float]:
    """The seconds from the command to the search's last trial, and to the last worker's end."""
    name, started = f"by-{workers}", time.time()
    with ExitStack() as stack:
        running = []
        for place in range(workers):
            home = folder / name / str(place)
            program = standin.install(home, "24gb", speed=speed)
            arguments = ["--ollama", program, "--model", MODEL, "--space", folder / "space.yaml"]
            arguments += [
                "--trials",
                trials,
                "--storage",
                url,
                "--study",
                name,
                "--out",
                home / "o",
            ]
            places = {"OLLAMA_MODELS": folder / "store", "TUNER_CACHE": home, "TMPDIR": home}
            log = stack.enter_context((home / "log").open("w"))
            options = {"env": os.environ | places, "stdout": log, "stderr": log}
            running.append(
                stack.enter_context(subprocess.Popen(real.command(*arguments), **options))
            )
    ended = time.time()
    if any(process.returncode for process in running):
        raise click.ClickException("".join(path.read_text() for path in folder.rglob("log")))
    with Storage(url).opened() as storage:
        made = storage.get(name)
        searched = {trial.number for trial in made.trials if trial.searched}
        last = max(t.datetime_start for t in made.optuna.trials if t.number in searched)
        click.echo(
            f"{workers}: {made.searched} trials, {len(made.repeats)} repeats, "
            f"{sum(len(trial.outcome.retaken) for trial in made.trials)} retaken samples, "
            f"{made.decision.verdict} {made.decision.speedup.ratio:.2f}×, "
            f"search {last.timestamp() - started:.0f} s, all {ended - started:.0f} s"
        )
    return last.timestamp() - started, ended - started


@click.command(help=__doc__)
@click.option("--trials", default=400)
@click.option("--speed", default=3.0, help="How much faster than real time the stand-ins run.")
@click.option("--workers", "counts", default=[8, 1], multiple=True)
def main(trials: int, speed: float, counts: list[int]) -> None:
    with tempfile.TemporaryDirectory() as name, postgres() as server:
        folder = Path(name)
        standin.stock(folder / "store", MODEL, "q4_K_M")
        (folder / "space.yaml").write_text(
            "num_batch: {min: 16, max: 1024, step: 4}\nnum_thread: [null, 4]\n"
        )
        times = [study(folder, server.url, count, trials, speed) for count in counts]
    search, whole = (last / first for first, last in zip(times[0], times[-1], strict=True))
    click.echo(f"The search ends {search:.1f}× sooner, and the whole study {whole:.1f}×.")


if __name__ == "__main__":
    main()
