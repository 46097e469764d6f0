"""Would it pay to screen on a quarter of the prompt and eight tokens, and promote the best?"""

from statistics import fmean

import numpy as np

from benchmarks.search.landscape import read_lines
from benchmarks.search.race import read
from tuner.core.profile import SHORT_ANSWER_TOKENS

SCREENED_TOKENS = 8


def screening(name: str) -> tuple[str, str, str]:
    """A screened trial's cost against a full one's, and how well it ranks the contenders."""
    found = read(name)
    profile, baseline = found.record.profile, found.record.space.baseline
    visits = [line for line in read_lines(name) if "short_prompt" in line]
    short = fmean(
        v["load"] + v["short_prompt"] + SCREENED_TOKENS * v["short_token"] for v in visits
    )
    full = fmean(v["load"] + v["prompt"] + SHORT_ANSWER_TOKENS * v["token"] for v in visits)
    best = found.seconds(found.best())
    pairs = [
        (4 * v["short_prompt"] + profile.answer_tokens * v["short_token"], truth)
        for v in visits
        if best <= (truth := found.seconds(baseline | v["changes"])) <= 1.4 * best
    ]
    ranks = np.argsort(np.argsort(pairs, axis=0), axis=0)
    place = ranks[ranks[:, 1].argmin(), 0] + 1
    return f"{short / full:.0%}", f"{place} of {len(pairs)}", f"{np.corrcoef(ranks.T)[0, 1]:.2f}"
