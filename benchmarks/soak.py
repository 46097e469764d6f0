"""Kill the tuner or its server at random moments on real Ollama, and check what is left."""

import json
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import click
import psutil

from tests.support import real
from tests.support.forked import left_running
from tests.support.thin import thinned
from tuner.core.errors import BadInput
from tuner.storage.database import Storage

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KILLS_A_STUDY = 25
STAGES = "Starting|Checking your|Making|Timing your|Best so far|Building|Comparing|Timing the"
STAGES += "|Checking what|Confirming"


class Soak:
    def __init__(self, folder: Path, store: Path, draws: random.Random) -> None:
        self.folder, self.store, self.draws = folder, store, draws
        self.before, self.kept = real.snapshot(store), {}
        folder.mkdir()
        (folder / "space.yaml").write_text("num_batch: auto\nquantization: [f16, q8_0]\n")
        self.command = real.command(
            *("--model", "slow", "--ollama", real.program(), "--space", "space.yaml", "--no-pull"),
            *("--prompt", real.PROMPT, "--answer-tokens", 8, "--trials", 5, "--json"),
        )
        self.places = {"OLLAMA_MODELS": str(store), "TUNER_CACHE": str(folder / "cache")}

    def start(self) -> subprocess.Popen:
        return subprocess.Popen(
            self.command,
            cwd=self.folder,
            env=os.environ | self.places,
            preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in SIGNALS[2:]],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def kill_once(self, longest: float) -> tuple[str, float] | None:
        """The stage, and the seconds until all was gone. None if the study ended first."""
        with self.start() as tune:
            said = tune.stderr.readline()  # Python has started
            with suppress(subprocess.TimeoutExpired):
                tune.wait(self.draws.expovariate(1 / longest))
            if tune.poll() is None:
                if self.draws.random() < 0.2:
                    with suppress(psutil.Error, IndexError):
                        family = psutil.Process(tune.pid).children(recursive=True)
                        self.draws.choice(family[1:]).kill()
                tune.send_signal(self.draws.choice(SIGNALS))
            killed = time.monotonic()
            said += tune.stderr.read()
        assert "Traceback" not in said, said
        assert not left_running(self.folder / "cache"), said
        seconds = time.monotonic() - killed
        self.check(said)
        stage = ["Starting", *re.findall(f"(?m)^({STAGES})", said)][-1]
        return (stage, seconds) if tune.returncode else None

    def check(self, said: str) -> None:
        assert real.snapshot(self.store) == self.before
        stored = {}
        with suppress(BadInput), Storage(self.folder / "studies.db").opened() as storage:
            stored = {trial.number: trial.outcome.sample for trial in storage.get(None).trials}
        assert self.kept.items() <= stored.items(), said
        assert {int(number) for number in re.findall(r"(?m)^ {3}(\d) ", said)} <= stored.keys()
        self.kept = stored
        for modelfile in self.folder.glob("tuned/*/Modelfile"):
            assert re.search(r"(?ms)^FROM .*\n\Z", modelfile.read_text())

    def finish(self) -> str:
        with self.start() as tune:
            printed, said = tune.communicate()
        assert tune.returncode == 0, said
        self.check(said)
        assert not list(self.folder.rglob("*.partial")) + list(
            self.folder.glob("cache/tuner-cache/scratch/*")
        )
        return json.loads(printed)["verdict"]


@click.command(help=__doc__)
@click.option("--kills", default=200)
@click.option("--seed", default=0)
@click.option("--seconds", default=1.2, help="The mean time that a run is given.")
def main(kills: int, seed: int, seconds: float) -> None:
    stages, verdicts, slowest, draws = Counter(), Counter(), 0.0, random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        weights = thinned(real.safetensors(), folder / "weights")
        with real.users_server(folder / "store", folder / "home") as server:
            server.create("slow", f'FROM "{weights}"\nPARAMETER num_batch 1')
        while stages.total() < kills:
            soak = Soak(folder / f"study-{verdicts.total()}", folder / "store", draws)
            for _ in range(min(KILLS_A_STUDY, kills - stages.total())):
                if not (kill := soak.kill_once(seconds)):
                    break
                stages[kill[0]], slowest = stages[kill[0]] + 1, max(slowest, kill[1])
            verdicts[soak.finish()] += 1
            click.echo(f"{stages.total()} kills; all gone within {slowest:.1f} s; {dict(verdicts)}")
    click.echo(f"By the last stage that was shown: {dict(stages)}")


if __name__ == "__main__":
    main()
