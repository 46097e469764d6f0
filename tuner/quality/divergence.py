"""The KL divergence between next-token distributions, of which Ollama lists only the top 20."""

import math
from collections.abc import Sequence
from statistics import fmean

from tuner.core.outcome import Drift

Distribution = dict[bytes, float]

_NEXT_TO_NOTHING = 1e-6  # Below this, what a list leaves over is rounding error.
_HIDDEN = b""  # llama-server lists its control tokens, such as the answer's end, without text.


def divergence(reference: Distribution, candidate: Distribution) -> float:
    """It never falls as the candidate moves probability away from the reference's favourite.

    Each token that has lost probability counts by itself. The tokens that have gained are pooled,
    or the sum would fall whenever one of them is pushed off the list.
    """
    favourite = _favourite(reference)
    if not candidate:
        # Ollama lists nothing when the answer ends, so the end has overtaken the favourite.
        candidate = {favourite: (reference[favourite] + reference.get(_HIDDEN, 0)) / 2}
    total = max(sum(candidate.values()), 1)  # Broken weights can give shares that exceed 1.
    listed = {token: share / total for token, share in candidate.items()}
    least = min(listed.values())
    pairs = [(reference[favourite], listed.get(favourite, min(least, _NEXT_TO_NOTHING)))]
    for token, share in reference.items():
        if token != favourite and (left := listed.get(token, least)) < share:
            pairs.append((share, left))
    p_rest, q_rest = (max(1 - sum(side), _NEXT_TO_NOTHING) for side in zip(*pairs, strict=True))
    pairs.append((p_rest, q_rest))
    return max(sum(p * math.log(p / max(q, _NEXT_TO_NOTHING**2)) for p, q in pairs), 0.0)


def compare(
    references: Sequence[Distribution], candidates: Sequence[Distribution], exhausted: bool
) -> Drift:
    pairs = [(p, q) for p, q in zip(references, candidates, strict=False) if p]
    same = [bool(q) and _favourite(p) == _favourite(q) for p, q in pairs]
    return Drift([round(divergence(p, q), 6) for p, q in pairs], fmean(same), exhausted)


def _favourite(shares: Distribution) -> bytes:
    return max(shares, key=shares.__getitem__)
