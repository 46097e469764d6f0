"""The KL divergence between next-token distributions, of which Ollama lists only the top 20."""

import math
from collections.abc import Sequence
from statistics import fmean

from tuner.core.outcome import Drift

Distribution = dict[bytes, float]

_NEXT_TO_NOTHING = 1e-6  # Any share below this is rounding error.
_ALWAYS_LISTED = 1 / 20  # No token with this share can be pushed off the list by others.
_HIDDEN = b""  # llama-server lists its control tokens, such as the answer's end, without text.


def divergence(reference: Distribution, candidate: Distribution) -> float:
    """It never falls as the candidate moves probability away from the reference's favourite.

    Every token of the reference counts, and a missing one has at most the least listed share.
    The likely tokens count one by one, and the rest as a pool. Within the pool only losses can be
    trusted, because a token that gains can still be pushed off the list. Gains make up the other
    half of a divergence, so those losses count twice.
    """
    favourite = _favourite(reference)
    if not candidate and reference.get(_HIDDEN, 0) > _ALWAYS_LISTED:
        # Ollama lists nothing when the answer ends, and rounding can lift a likely end to the top.
        candidate = {favourite: (reference[favourite] + reference[_HIDDEN]) / 2}
    most = -reference[favourite] * math.log(_NEXT_TO_NOTHING)
    if favourite not in candidate:
        return most  # Nothing shows how far the favourite fell, so it counts as lost.
    total = max(sum(candidate.values()), 1)  # Broken weights can give shares that exceed 1.
    least = min(candidate.values())
    left = {t: candidate.get(t, min(least, share)) / total for t, share in reference.items()}
    likely = {t for t, share in reference.items() if share > _ALWAYS_LISTED} | {favourite}
    p_pool, q_pool = (1 - sum(side[token] for token in likely) for side in (reference, left))
    shrunk = min(q_pool / max(p_pool, _NEXT_TO_NOTHING), 1)
    pooled = [(reference[token] * shrunk, left[token]) for token in reference.keys() - likely]
    terms = [_term(reference[token], left[token]) for token in likely]
    terms += [_term(p_pool, q_pool), *(2 * _term(p, q) for p, q in pooled if q < p)]
    return min(sum(terms), most)


def _term(p: float, q: float) -> float:
    """It is never negative, and over a whole distribution it sums to the KL divergence."""
    p, q = max(p, _NEXT_TO_NOTHING), max(q, _NEXT_TO_NOTHING)
    return max(p * math.log(p / q) - p + q, 0.0)


def compare(
    references: Sequence[Distribution], candidates: Sequence[Distribution], exhausted: bool
) -> Drift:
    pairs = [(p, q) for p, q in zip(references, candidates, strict=False) if p]
    same = [bool(q) and _favourite(p) == _favourite(q) for p, q in pairs]
    return Drift([round(divergence(p, q), 6) for p, q in pairs], fmean(same), exhausted)


def _favourite(shares: Distribution) -> bytes:
    return max(shares, key=shares.__getitem__)
