"""On real Ollama, at equal time: the defaults, popular advice, llama-optimus, plain TPE, tune."""

import ast
import functools
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import click
import optuna

import tuner
from benchmarks.search.plain import plain_search
from tuner.commands.steps.derive_space import derive_space
from tuner.commands.steps.server_setup import ALWAYS_KNOWN, private_ollama
from tuner.core.deadline import Deadline
from tuner.core.decision import Round
from tuner.core.metrics import LATENCY
from tuner.core.outcome import equally_long
from tuner.core.progress import Progress
from tuner.knobs import config as configs
from tuner.measure.calibration import calibrate
from tuner.measure.trial_runner import TrialRunner
from tuner.quality.drift import DriftMeter
from tuner.search.search import HOPELESS
from tuner.space.spec import load_spec
from tuner.study.comparison import judge
from tuner.study.notes import show_speedup
from tuner.workload.reading import load_workload

ANSWER_TOKENS = 32
ROUNDS = 12
ADVICE = {
    "flash_attention": True,
    "kv_cache_type": "q8_0",
    "quantization": "q4_K_M",
    "num_batch": 1024,
}


def optimus(program: str, llama_bin: str, weights: Path, seconds: float) -> dict:
    """It has no time limit, so it gets the trials that fit, going by one run of llama-bench."""
    started = time.monotonic()
    trial_runner = [
        Path(llama_bin, "llama-bench"),
        "-m",
        weights,
        "-r",
        "1",
        "-n",
        "64",
        "-p",
        "128",
    ]
    subprocess.run(trial_runner, check=True, capture_output=True)
    # It has two stages of so many trials, and two runs between them.
    trials = max(round((seconds / (1.4 * (time.monotonic() - started)) - 2) / 2), 1)
    command = [program, "--llama-bin", llama_bin, "--model", weights, "--metric", "mean"]
    command += ["--trials", str(trials), "-r", "1", "--n-tokens", "64", "--ngl-max", "0"]
    best, options = {}, {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    options |= {"env": os.environ | {"PYTHONUNBUFFERED": "1"}, "start_new_session": True}
    with subprocess.Popen([*command, "--no-warmup"], **options) as running:
        for line in running.stdout:
            if stage := re.match(r"Best config Stage_([23]): (.*)", line):
                best |= ast.literal_eval(stage[2])
                if stage[1] == "3":  # its closing comparison is no part of the search
                    os.killpg(running.pid, signal.SIGKILL)
    return {
        "num_batch": min(best["batch"], best["u_batch"]),
        "num_thread": best["threads"],
        "flash_attention": bool(best["flash_attn"]),
    }


@click.command(help=__doc__)
@click.option("--model", help="An F16 model.")
@click.option("--ollama")
@click.option("--optimus", "optimus_program", required=True, help="The path of llama-optimus.")
@click.option("--llama-bin", required=True, help="The folder with llama-bench.")
@click.option("--seconds", default=240)
def main(model: str, ollama: str, optimus_program: str, llama_bin: str, seconds: int) -> None:
    took, started = {}, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        places = {"storage": Path(folder, "studies.db"), "out": folder, "pull": False}
        result = tuner.tune(
            model=model, ollama=ollama, answer_tokens=ANSWER_TOKENS, timeout=seconds, **places
        )
    took["tune"], started = time.monotonic() - started, time.monotonic()
    spec, workload = load_spec("default"), load_workload(None, [], {}, None, ANSWER_TOKENS)
    with private_ollama(ollama, model, workload, Progress(), Deadline()) as setup:
        server = setup.server
        found = calibrate(server, server.own_config([*spec, *ALWAYS_KNOWN]), 0, Progress())
        space, own = derive_space(setup, spec, found, True)[0], found.baseline
        trial_runner, meter = (
            TrialRunner(server, found.profile, own, []),
            DriftMeter(server, own, found.profile),
        )
        whole = functools.partial(trial_runner, whole_answer=True)
        search = plain_search(space, whole, meter, optuna.samplers.TPESampler(seed=0))
        by_tpe = next(best for best in search if time.monotonic() > started + seconds)
        took["plain TPE"], started = time.monotonic() - started, time.monotonic()
        carried = optimus(optimus_program, llama_bin, server.variants.model.weights.path, seconds)
        took["llama-optimus"] = time.monotonic() - started
        click.echo(f"Searched for {took}; now the paired rounds.", err=True)
        arms = {
            "defaults": own,
            "popular advice": own | ADVICE,
            "llama-optimus": own | carried,
            "plain TPE": by_tpe,
            "tune": own | result.winner.config,
        }
        played = []
        for _ in range(ROUNDS):
            samples = {name: whole(arms[name]).sample for name in random.sample([*arms], len(arms))}
            played.append(equally_long([samples[name] for name in arms]))
        click.echo("| Settings from | Took | Changes | Against the defaults |\n|---|---|---|---|")
        for place, (name, config) in enumerate(arms.items()):
            speedup = judge([Round(place, row[0], row[place]) for row in played], LATENCY).speedup
            click.echo(
                f"| {name} | {took.get(name, 0):.0f} s "
                f"| {configs.describe(configs.changes(config, own)) or 'none'} "
                f"| {show_speedup(speedup)} |"
            )
        click.echo(f"tune itself reported {result.verdict}, {result.speedup}")

        call, started = played[-1][0].seconds, time.monotonic()
        stalled = trial_runner(own | {"num_thread": 32}, give_up_after=HOPELESS * 1.25 * call)
        calls = (time.monotonic() - started) / call
        click.echo(f"A trial with 32 threads: {stalled.status}, {calls:.1f} baseline calls")


if __name__ == "__main__":
    main()
