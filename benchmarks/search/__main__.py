"""Replay the recorded landscapes through the search and its rivals. It needs no server."""

import json
import os
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from statistics import fmean, median

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the runs are spread over processes

import click

from benchmarks.search import landscape, race, unbudgeted, verdicts
from benchmarks.search.ablations import ABLATIONS, without
from benchmarks.search.plot import plot
from benchmarks.search.table import kept
from tuner.core.units import show_seconds
from tuner.knobs import config as configs

CLOSE = 0.05
VERDICTS = "faster", "no-gain", "unconfirmed"


def row(*cells: object) -> None:
    click.echo("| " + " | ".join(map(str, cells)) + " |")


def heading(*cells: str) -> None:
    click.echo()
    row(*cells)
    row(*["---"] * len(cells))


def describe(names: list[str]) -> None:
    heading("Landscape", "Model", "Ollama", "Tokens", "Configurations", "Noise", "Best", "Gain")
    for found in map(race.read, names):
        record, best = found.record, found.best()
        row(
            found.name,
            record.model,
            record.ollama_version,
            f"{record.profile.prompt_tokens[0]} + {record.profile.answer_tokens}",
            len(found.points),
            f"{found.noise_size:.0%}",
            configs.describe(configs.changes(best, record.space.baseline)) or "the baseline",
            f"{found.seconds(record.space.baseline) / found.seconds(best):.2f}×",
        )


def figures(pool: Executor, source: race.Source, seeds: int) -> tuple[dict, dict]:
    runs = list(pool.map(unbudgeted.run, repeat(source), range(seeds)))
    courses = {
        runner: list(pool.map(race.race, repeat(source), repeat(runner), range(seeds)))
        for runner in race.RUNNERS
    }
    ours, theirs = courses.values()
    return {
        "within_5_percent": fmean(run.regret <= CLOSE for run in runs),
        "calls": median(run.calls for run in runs),
        "regret": median(course.regret for course in ours),
        "tpe_regret": median(course.regret for course in theirs),
        "seconds_to_3_percent": median(course.seconds_to_near for course in ours),
        "tpe_seconds_to_3_percent": median(course.seconds_to_near for course in theirs),
        "verdicts": {name: sum(run.verdict == name for run in runs) for name in VERDICTS},
    }, courses


def races(pool: Executor, sources: list[race.Source], seeds: int) -> dict:
    heading(
        *("Landscape", "No budget: within 5%", "Calls", ", ".join(VERDICTS)),
        *("50 trials: regret", "TPE's", "Time to 3%", "TPE takes"),
    )
    courses = {}
    for source in sources:
        name, (found, by_runner) = race.read(source).name, figures(pool, source, seeds)
        courses |= {(name, runner): runs for runner, runs in by_runner.items()}
        row(
            name,
            f"{found['within_5_percent']:.0%}",
            f"{found['calls']:.0f}",
            ", ".join(map(str, found["verdicts"].values())),
            f"{found['regret']:.1%}",
            f"{found['tpe_regret']:.1%}",
            show_seconds(found["seconds_to_3_percent"]),
            f"{found['tpe_seconds_to_3_percent'] / found['seconds_to_3_percent']:.1f}×",
        )
    return courses


def claims(pool: Executor, names: list[str], runs: int, first: int) -> None:
    heading("Truth", *VERDICTS, "Intervals that held it", "Rounds", "Calls")
    seeds = range(first, first + runs)
    noises = [names[seed % len(names)] for seed in seeds]
    for name, truth in verdicts.TRUTHS.items():
        made = list(pool.map(verdicts.claim, noises, repeat(truth), seeds, chunksize=10))
        held = [claim.covers for claim in made if claim.covers is not None]
        row(
            name,
            *(f"{fmean(claim.verdict == each for claim in made):.1%}" for each in VERDICTS),
            f"{sum(held)} of {len(held)}",
            f"{fmean(claim.rounds for claim in made):.1f}",
            f"{median(claim.calls for claim in made):.0f}",
        )


def _recorded(sources: list[race.Source]) -> list[str]:
    """These have the noise of a real machine."""
    return [each for each in sources if isinstance(each, str) and not each.startswith("simulated")]


def ablations(pool: Executor, names: list[str], seeds: int) -> None:
    heading("Taken out", "Mean regret", "Mean calls", "No gain: mean calls", "15% gain: no-gain")
    recorded = _recorded(names)
    for name in ABLATIONS:

        def played(work, sources, *more, name=name):
            jobs = [(name, work, s, *more, seed) for s in sources for seed in range(seeds)]
            return list(pool.map(without, *zip(*jobs, strict=True), chunksize=5))

        runs = played(unbudgeted.run, names)
        flat = played(verdicts.claim, recorded, verdicts.Truth())
        gains = played(verdicts.claim, recorded, verdicts.Truth(1.15, noise=0.04))
        row(
            name,
            f"{fmean(run.regret for run in runs):.1%}",
            f"{fmean(run.calls for run in runs):.1f}",
            f"{fmean(claim.calls for claim in flat):.1f}",
            f"{fmean(claim.verdict == 'no-gain' for claim in gains):.1%}",
        )


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--seeds", default=30, help="Searches for each landscape and rival; 0 for none.")
@click.option("--verdicts", "verdict_runs", default=0, help="Runs for each known gain.")
@click.option("--first-seed", default=0, help="Where the seeds of --verdicts begin.")
@click.option("--ablations", "ablating", is_flag=True, help="Take out one heuristic at a time.")
@click.option("--table", type=click.Path(exists=True, path_type=Path), help="Replay this CSV file.")
@click.option("--prompt-tokens", default=512, help="For --table.")
@click.option("--answer-tokens", default=128, help="For --table.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures of one landscape.")
@click.option("--plot", "picture", metavar="FILE", help="Write the convergence plot.")
def main(
    names: tuple[str, ...],
    seeds: int,
    verdict_runs: int,
    first_seed: int,
    ablating: bool,
    table: Path | None,
    prompt_tokens: int,
    answer_tokens: int,
    as_json: bool,
    picture: str,
) -> None:
    chosen = [(table, prompt_tokens, answer_tokens)] if table else list(names)
    chosen = chosen or [*landscape.names(), *kept()]
    with ProcessPoolExecutor() as pool:
        if as_json:
            click.echo(json.dumps(figures(pool, chosen[0], seeds)[0]))
        elif ablating:
            ablations(pool, chosen, seeds)
        elif seeds:
            describe(chosen)
            courses = races(pool, chosen, seeds)
            if picture:
                plot(courses, picture)
        if verdict_runs:
            recorded = _recorded(chosen)
            claims(pool, recorded, verdict_runs, first_seed)


if __name__ == "__main__":
    main()
