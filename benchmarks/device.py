"""Placement on a real device: the search against a grid, and the estimates against the log."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from tuner.commands.options import parse_options
from tuner.commands.steps.derive_space import derive_space, names_in_a_config
from tuner.commands.steps.server_setup import private_ollama
from tuner.commands.tune import help_search
from tuner.core.deadline import Deadline
from tuner.core.outcome import Outcome
from tuner.core.progress import Progress
from tuner.core.sizing import MIB
from tuner.core.values import Config
from tuner.estimate.fit import Fit
from tuner.knobs.config import changes, describe
from tuner.measure.calibration import calibrate
from tuner.measure.trial_runner import TrialRunner
from tuner.space.space import Space
from tuner.space.spec import load_spec
from tuner.storage.database import Storage
from tuner.workload.reading import load_workload

PROMPT = (
    "Explain the following code:\n"
    + (Path(__file__).parents[1] / "examples/snippet.txt").read_text()
)
ANSWER_TOKENS = 24
# An RPC device shares the processors, so it is the faster only if the rest has one thread.
CLIENT_OPTIONS = {"num_thread": 1}
OTHER_SIZES: list[Config] = [
    {"num_ctx": 1024, "num_gpu": 999},
    {"num_ctx": 8192, "num_batch": 512, "num_gpu": 999},
    {"num_batch": 128, "num_gpu": 999},
    {"kv_cache_type": "q8_0", "flash_attention": True, "num_gpu": 999},
]


@click.group(help=__doc__)
def main() -> None:
    pass


@contextmanager
def measuring(program: Path, model: str) -> Iterator[tuple[TrialRunner, Space]]:
    spec = load_spec("default")
    workload = load_workload(PROMPT, [], CLIENT_OPTIONS, None, ANSWER_TOKENS)
    with private_ollama(program, model, workload, Progress(), Deadline()) as setup:
        own = setup.server.own_config(names_in_a_config(spec))
        found = calibrate(setup.server, own, 0, Progress())
        space, _ = derive_space(setup, spec, found, server_changes=True)
        yield TrialRunner(setup.server, found.profile, found.baseline, []), space


def line(changed: Config, outcome: Outcome) -> str:
    placed = sum(share.weight_bytes for share in outcome.memory.shares) / MIB
    result = f"{outcome.seconds:.2f} s" if outcome.seconds else outcome.status
    return f"{placed:6.0f} MiB of weights on the device  {result:>12}  {describe(changed)}"


@main.command()
@click.option("--ollama", "program", type=Path, required=True)
@click.option("--model", required=True)
@click.option("--trials", default=8)
@click.option("--space", "space_name", default="default")
@click.option("--grid", "steps", multiple=True, type=int, help="Layers with experts on the CPU.")
def split(program: Path, model: str, trials: int, space_name: str, steps: tuple[int, ...]) -> None:
    """A study's trials, and then a grid at the smallest context that the study could choose."""
    with tempfile.TemporaryDirectory() as folder:
        storage = Path(folder, "studies.db")
        options = parse_options(
            ollama=program,
            model=model,
            prompt=PROMPT,
            answer_tokens=ANSWER_TOKENS,
            client_options=CLIENT_OPTIONS,
            trials=trials,
            space=space_name,
            storage=storage,
            out=Path(folder, "out"),
            pull=False,
        )
        help_search(options, options.read_workload(), place=0)  # which doesn't confirm
        with Storage(storage).opened() as opened:
            study = opened.repository(opened.names()[0]).study
    for trial in study.trials:
        changed = changes(trial.config, study.space.baseline)
        click.echo(f"{trial.number:2} {line(changed, trial.outcome)}")
    if not steps:
        return
    with measuring(program, model) as (measure, space):
        smallest = min(filter(None, space.choices["num_ctx"]))
        for count in steps:
            point: Config = {"num_ctx": smallest, "num_gpu": 999, "cpu_moe_layers": count or None}
            click.echo(f"   {line(point, measure(space.baseline | point))}")


@main.command()
@click.option("--ollama", "program", type=Path, required=True)
@click.option("--model", required=True)
def memory(program: Path, model: str) -> None:
    """The candidates, and the estimate after one load against the buffers of other loads."""
    with measuring(program, model) as (measure, space):
        assert space.sizing, "the model got no sizing"
        placing = ("num_ctx", "num_gpu", "fit_margin", "cpu_moe_layers", "quantization")
        click.echo({name: space.choices.get(name) for name in placing})
        fit = Fit(space.sizing, space.defaults | {"num_batch": 512})
        for changed in OTHER_SIZES:
            placement = fit.placement(space.baseline | changed)
            assert placement
            estimated = sum(share.bytes for share in placement.shares)
            outcome = measure(space.baseline | changed)
            logged = sum(share.bytes for share in outcome.memory.shares)
            error = f"{estimated / logged - 1:+.1%}" if logged else outcome.status
            click.echo(f"{logged / MIB:6.0f} MiB logged  {error:>8}  {describe(changed)}")


if __name__ == "__main__":
    main()
