"""Checking the GPUs and proportions that a search space names."""

import re
from collections.abc import Sequence

from tuner.core.config import Value, names_gpu
from tuner.core.errors import BadInput


def named_gpus(value: Value, ids: Sequence[str]) -> Value:
    """Numbers count the GPUs that the user's server sees, so no choice leaves an allocation."""
    if value is None:
        return None
    chosen = set()
    for word in (word.strip() for word in str(value).split(",")):
        if word.isdecimal():
            found = list(ids[int(word) :][:1])
        else:
            found = [id for id in ids if names_gpu(word, id) or names_gpu(id, word)]
        if len(found) != 1:
            listed = ", ".join(f"{number} ({id})" for number, id in enumerate(ids))
            raise BadInput(
                f"The search space names the GPU {word!r}, and your Ollama may use {listed}. "
                'Write each choice like "0" or "0,1".'
            )
        chosen.add(found[0])
    return ",".join(id for id in ids if id in chosen)


def checked_proportions(value: Value, count: int) -> Value:
    text = str(value).replace(" ", "")
    numbers = re.fullmatch(rf"\d+(\.\d+)?(,\d+(\.\d+)?){{{count - 1}}}", text)
    if value is not None and not (numbers and any(map(float, text.split(",")))):
        example = ",".join(["3", *["1"] * (count - 1)])
        raise BadInput(
            f"tensor_split takes a share for each of your {count} GPUs, in quotes, like "
            f'"{example}", not {value!r}.'
        )
    return None if value is None else text
