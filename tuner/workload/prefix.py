"""What a server's prefix cache may know of a request, and the nonce that hides the rest."""

import itertools
import os
import random
import re
from collections.abc import Sequence

from tuner.workload.request import START, Request, Spot

# A random start, as a running server may still remember an earlier command's.
_numbers = itertools.count(random.randrange(10**5))


def nonce() -> str:
    """Lone digits take the same tokens whatever they are; the first is never the last one's."""
    return " ".join(reversed(f"{next(_numbers) % 10**5:05d}")) + "\n"


def end_of_shared_prefix(requests: Sequence[Request]) -> Spot:
    """One request alone shows nothing that the next would have too."""
    distinct = {request.turns for request in requests}
    if len(distinct) < 2:
        return START
    last = min(map(len, distinct)) - 1
    number = 0
    while number < last and len({turns[number] for turns in distinct}) == 1:
        number += 1
    if len({turns[number].role for turns in distinct}) > 1:
        return Spot(number, 0)
    common = os.path.commonprefix([turns[number].text for turns in distinct])  # noqa: RUF071
    # A nonce in the middle of a word would change how the text around it splits.
    whole_words = re.match(r".*\s", common, re.DOTALL)
    return Spot(number, whole_words.end() if whole_words else 0)
