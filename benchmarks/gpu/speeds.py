"""The speeds of `tune plan` against other people's: python -m benchmarks.gpu.speeds FOLDER

FOLDER holds clones of the repositories in `runs.REPOSITORIES`. Each figure is estimated with
prices that were fitted without its whole family of hardware.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from benchmarks.gpu import runs as published
from benchmarks.gpu.prices import DEVICES, START, Fitter, errors
from benchmarks.gpu.runs import Run
from tuner.core.errors import BadInput
from tuner.estimate import cards, models, speed
from tuner.estimate.weights import parameters

_FEWEST = 20  # figures that a range is drawn from
_DATA = Path(speed.__file__).with_name("data")
_WRITTEN = "# Written by `python -m benchmarks.gpu.speeds FOLDER --write`.\n"


def groups_of(run: Run) -> list[str]:
    """Those that ranges are drawn from, and then those that are only reported."""
    shape, on_cpu = run.placement.shape, not run.placement.shares
    others = {
        "(experts)": shape.experts,
        "(GPUs)": not on_cpu,
        "(CPUs, from 1B)": on_cpu and parameters(shape) >= 1e9,
        "(builds of 2026)": run.year == 2026,
    }
    return [*speed.kinds(run.placement), *(name for name, holds in others.items() if holds)]


def by_group(runs: Sequence[Run], ratios: np.ndarray) -> dict[str, np.ndarray]:
    grouped = defaultdict(list)
    for run, ratio in zip(runs, ratios, strict=True):
        for group in groups_of(run):
            grouped[group].append(ratio)
    return {group: np.array(found) for group, found in sorted(grouped.items())}


def coverage(folder: Path) -> None:
    board, reports = published.leaderboard(folder), list(published.community(folder))
    names = {row["model"]["hfId"] for row in board}
    names |= {result["model"].rpartition("/")[2] for _, result in reports}
    matches = Counter(known.match if (known := models.look_up(n)) else None for n in names)
    print(f"{len(names)} model names in llmfit, by how they are matched: {dict(matches)}")
    gpus = {published.gpu_of(row["hardware"]) for row in board} - {None}
    gpus |= {hardware["hardwareName"] for hardware, _ in reports}
    print(f"{len(gpus)} GPU names, of which these are refused: {list(filter(_refused, gpus))}")


def _refused(name: str) -> bool:
    try:
        return not cards.described(name)
    except BadInput:
        return True


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace the prices and errors that the package has.")
def main(folder: Path, write: bool) -> None:
    for name, owner in published.REPOSITORIES.items():
        if not (folder / name).is_dir():
            clone = f"git clone --depth 1 https://github.com/{owner}/{name} {folder / name}"
            raise click.UsageError(f"{name} is missing. Run: {clone}")
    coverage(folder)
    everything = published.everything(folder)
    prices = [f"phase,amount,{','.join(DEVICES)}"]
    spreads = ["phase,kind,figures,median,low,high"]
    for phase, amounts in START.items():
        fitter = Fitter([run for run in everything if run.phase == phase])
        print(f"\n{phase} speed, {len({run.family for run in fitter.runs})} families")
        print(f"  {'':18} figures  median error  published over estimated, 10% to 90%")
        unseen = by_group(fitter.runs, fitter.held_out([run.family for run in fitter.runs]))
        seen = by_group(fitter.runs, fitter.fitted())
        for group, ratios in unseen.items():
            error = np.median(errors(ratios))
            # The range is put around the shipped estimate, so it has to suit that one's ratios too.
            low = min(np.quantile(ratios, 0.1), np.quantile(seen[group], 0.1))
            high = max(np.quantile(ratios, 0.9), np.quantile(seen[group], 0.9))
            print(f"  {group:18} {len(ratios):7} {error:13.1%}  {low:.2f} to {high:.2f}")
            if len(ratios) >= _FEWEST and not group.startswith("("):
                spreads.append(f"{phase},{group},{len(ratios)},{error:.3f},{low:.2f},{high:.2f}")
        fitted = fitter.prices()
        for name in amounts:
            prices.append(",".join([phase, name, *(f"{fitted[d, name]:.3g}" for d in DEVICES)]))
    if write:
        about = "# The seconds that a unit of each amount in work.py takes, by device.\n"
        (_DATA / "prices.csv").write_text(_WRITTEN + about + "\n".join(prices) + "\n")
        about = "# Errors on unseen families of hardware. The columns are those of `Spread`.\n"
        (_DATA / "errors.csv").write_text(_WRITTEN + about + "\n".join(spreads) + "\n")


if __name__ == "__main__":
    main()
