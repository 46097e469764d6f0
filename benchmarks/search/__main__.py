"""Replay the recorded landscapes through the search and its rivals. It needs no server."""

import math
import os
from concurrent.futures import Executor, ProcessPoolExecutor
from itertools import repeat
from statistics import fmean, median

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the runs are spread over processes

import click

from benchmarks.search import landscape, race, unbudgeted, verdicts
from benchmarks.search.plot import plot
from benchmarks.search.screening import screening
from tuner.core.units import show_seconds
from tuner.knobs import config as configs

HELD_OUT = ("device-short", "experts-short")
REGRET_AFTER = (12, 50)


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


def races(pool: Executor, names: list[str], runners: list[str], seeds: int) -> dict:
    regrets = f"Regret at {', '.join(map(str, REGRET_AFTER))} trials"
    heading(
        *("Landscape", "Search", "Time to 3%", "Never", "TPE takes", "Within 5% in 12 loads"),
        *(regrets, "Restarts", "Crashed"),
    )
    courses, ratios = {}, {}
    for name in names:
        for runner in runners:
            runs = pool.map(race.race, repeat(name), repeat(runner), range(seeds))
            courses[name, runner] = list(runs)
        times = {r: median(c.seconds_at_least for c in courses[name, r]) for r in runners}
        for runner in runners:
            runs = courses[name, runner]
            ratios[name, runner] = times["plain TPE"] / times[runner]
            row(
                name,
                runner,
                show_seconds(times[runner]),
                sum(course.seconds_to_near == math.inf for course in runs),
                f"{ratios[name, runner]:.1f}×",
                f"{fmean(c.early_regret <= race.CLOSE for c in runs):.0%}",
                ", ".join(f"{median(c.regret_after(n) for c in runs):.1%}" for n in REGRET_AFTER),
                f"{fmean(c.restarts for c in runs):.0f}",
                f"{fmean(c.crashes for c in runs):.1f}",
            )
    groups = {
        "recorded": [n for n in names if n not in HELD_OUT and not n.startswith("simulated")],
        "simulated": [n for n in names if n.startswith("simulated")],
        "held out": [n for n in names if n in HELD_OUT],
    }
    heading("Landscapes", "Search", "TPE takes (median)", "Regret at 12 trials (median)")
    for label, group in groups.items():
        for runner in runners if group else []:
            regret = median(c.regret_after(12) for name in group for c in courses[name, runner])
            row(label, runner, f"{median(ratios[n, runner] for n in group):.1f}×", f"{regret:.1%}")
    return courses


def whole_runs(pool: Executor, names: list[str], seeds: int) -> None:
    heading(
        *("Landscape", "Calls (median, most)", "Trials", "faster, no-gain, unconfirmed"),
        *("Regret", "Gain said to be left", "That held"),
    )
    for name in names:
        runs = list(pool.map(unbudgeted.run, repeat(name), range(seeds)))
        said = [run for run in runs if run.gain_left]
        counts = (sum(r.verdict == v for r in runs) for v in ("faster", "no-gain", "unconfirmed"))
        row(
            name,
            f"{median(run.calls for run in runs):.0f}, {max(run.calls for run in runs):.0f}",
            f"{median(run.trials for run in runs):.0f}",
            ", ".join(map(str, counts)),
            f"{median(run.regret for run in runs):.1%}",
            f"{median(run.gain_left for run in said):.0%}" if said else "",
            f"{sum(run.regret <= run.gain_left for run in said)} of {len(said)}",
        )


def claims(pool: Executor, names: list[str], runs: int) -> None:
    heading("Truth", "Runs", "Said faster", "Interval covers the truth", "Rounds (mean)")
    noises = [names[seed % len(names)] for seed in range(runs)]
    for name, truth in verdicts.TRUTHS.items():
        made = list(pool.map(verdicts.claim, noises, repeat(truth), range(runs), chunksize=10))
        faster = [claim for claim in made if claim.faster]
        covered = f"{fmean(c.covers for c in faster):.1%}" if faster and truth.gain > 1 else ""
        row(
            name,
            runs,
            f"{len(faster) / runs:.1%}",
            covered,
            f"{fmean(c.rounds for c in made):.1f}",
        )


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--seeds", default=30, help="Searches for each landscape and rival; 0 for none.")
@click.option("--verdicts", "verdict_runs", default=1000, help="Runs for each truth; 0 for none.")
@click.option("--levers", is_flag=True, help="Also search with single levers taken away.")
@click.option("--plot", "picture", metavar="FILE", help="Write the convergence plot.")
def main(names: tuple[str, ...], seeds: int, verdict_runs: int, levers: bool, picture: str) -> None:
    chosen = list(names) or landscape.names()
    recorded = [name for name in chosen if not name.startswith("simulated")]
    describe(chosen)
    with ProcessPoolExecutor() as pool:
        if seeds:
            runners = [*race.RUNNERS, *(race.LEVERS if levers else [])]
            courses = races(pool, chosen, runners, seeds)
            whole_runs(pool, chosen, seeds)
            if picture:
                plot(courses, picture)
        if levers:
            heading("Landscape", "Screened time", "Best's place when screened", "Rank correlation")
            for name in recorded:
                row(name, *screening(name))
        if verdict_runs:
            claims(pool, recorded, verdict_runs)


if __name__ == "__main__":
    main()
