"""One study by one worker and by eight, on real PostgreSQL with stand-in servers."""

import socket
import tempfile
import time
from functools import partial
from pathlib import Path

import click

from tests import standin
from tests.support.forked import Run
from tests.support.postgres import postgres
from tuner.hardware import cpu
from tuner.storage.database import Storage
from tuner.study.verdict import decision_of

MODEL = "llama3.1:8b"


def alone_on_a_machine(name: str) -> None:
    """Or each worker would take the others for programs that disturb its samples."""
    socket.gethostname = lambda: name
    cpu.busy_seconds = lambda: (0, 1)


def study(folder: Path, url: str, workers: int, trials: int, speed: float) -> tuple[float, float]:
    """The seconds from the command to the search's last trial, and to the last worker's end."""
    name, started, runs = f"by-{workers}", time.time(), []
    for place in range(workers):
        home = folder / name / str(place)
        program = standin.install(home, "24gb", speed=speed)
        arguments = ["--ollama", program, "--model", MODEL, "--space", folder / "space.yaml"]
        arguments += ["--trials", trials, "--storage", url, "--study", name, "--out", home / "out"]
        places = {"OLLAMA_MODELS": folder / "store", "TUNER_CACHE": home, "TMPDIR": home}
        variables = {variable: str(path) for variable, path in places.items()}
        prepare = partial(alone_on_a_machine, f"machine-{place}")
        runs.append(Run(*arguments, prepare=prepare, **variables))
    for run in runs:
        run.process.join()
        run.ended()
    ended = time.time()
    with Storage(url).opened() as storage:
        repository = storage.repository(name)
        made, decision = repository.study, decision_of(repository.study)
        searched = {trial.number for trial in made.trials if trial.searched}
        last = max(
            t.datetime_start for t in repository.adapter.optuna.trials if t.number in searched
        )
        click.echo(
            f"{workers}: {made.searched} trials, "
            f"{len(made.trials) - made.searched} more, {len(made.rounds)} rounds, "
            f"{decision.verdict} {decision.speedup.ratio:.2f}×, "
            f"search {last.timestamp() - started:.0f} s, all {ended - started:.0f} s"
        )
    return last.timestamp() - started, ended - started


@click.command(help=__doc__)
@click.option("--trials", default=256)
@click.option("--speed", default=1.3, help="How much faster than real time the stand-ins run.")
@click.option("--workers", "counts", default=[8, 1], multiple=True)
def main(trials: int, speed: float, counts: list[int]) -> None:
    with tempfile.TemporaryDirectory() as name, postgres() as server:
        folder = Path(name)
        standin.stock(folder / "store", MODEL, "q4_K_M")
        (folder / "space.yaml").write_text(
            "num_batch: {min: 16, max: 1024, step: 4}\nnum_thread: [null, 2, 3, 4, 5, 6]\n"
        )
        Run("--version").ended()  # so that no study pays for starting the fork server
        times = [study(folder, server.url, count, trials, speed) for count in counts]
    search, whole = (last / first for first, last in zip(times[0], times[-1], strict=True))
    click.echo(f"The search ends {search:.1f}× sooner, and the whole study {whole:.1f}×.")


if __name__ == "__main__":
    main()
