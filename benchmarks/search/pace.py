"""Separating a machine's wandering pace from what configurations do, in a recorded sweep."""

import itertools

import numpy as np

from tuner.core.values import Config

NEIGHBOURS = 4
ROUNDS = 20


def paces(configs: list[Config], logs: list[float]) -> list[float]:
    """For each visit, the log factor by which the machine was slow at that time.

    Visits come in random order, so what a visit's neighbours have in common beyond the effects
    of their knobs and pairs of knobs is the machine's doing. A visit has no say in its own pace.
    """
    terms = [
        {(), *itertools.combinations(c.items(), 1), *itertools.combinations(c.items(), 2)}
        for c in configs
    ]
    columns = sorted(set().union(*terms), key=repr)
    design = np.array([[column in present for column in columns] for present in terms], float)
    penalty = np.diag([(0, 0.1, 3)[len(column)] for column in columns])
    fit = design @ np.linalg.solve(design.T @ design + penalty, design.T)
    places = np.arange(len(logs))
    near = abs(places[:, None] - places)
    weights = np.where((near > 0) & (near <= NEIGHBOURS), 1 / np.maximum(near, 1), 0)
    weights /= weights.sum(axis=1, keepdims=True)
    pace = np.zeros(len(logs))
    for _ in range(ROUNDS):
        pace = weights @ (logs - fit @ (logs - pace))
        pace -= np.median(pace)
    return pace.tolist()
