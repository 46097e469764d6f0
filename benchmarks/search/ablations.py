"""The search's heuristics, each with the constants that take it out."""

import math
from collections.abc import Callable
from unittest import mock

ABLATIONS = {
    "none": {},
    "giving up slow trials": {"tuner.search.search.HOPELESS": 10**6},
    "timing a suspect baseline again": {"tuner.search.search.STALL": math.inf},
    "doubting a stalled timing": {"tuner.search.points.STALL": math.inf},
    "probes": {"tuner.search.probes.MIN_PROMPT_TOKENS": math.inf},
    "preferring fewer changes": {"tuner.search.ranking.WORTH_A_CHANGE": 0},
    "two timings of each knob": {"tuner.search.outlook.TIMINGS_OF_A_KNOB": 1},
    "caution in choosing a challenger": {"tuner.search.ranking.CAUTION": 0},
}


def without(name: str, work: Callable, *arguments):
    patches = [mock.patch(*target) for target in ABLATIONS[name].items()]
    for patch in patches:
        patch.start()
    try:
        return work(*arguments)
    finally:
        mock.patch.stopall()
