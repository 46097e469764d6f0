"""Lists of GPUs and of their shares, as users and servers write them."""

import re

from tuner.core.errors import BadInput
from tuner.core.values import Config, Value
from tuner.knobs.facts import Facts

GPU_KNOBS = ("gpus", "rocm_gpus")


def names_gpu(word: str, gpu_id: str) -> bool:
    """The start of a UUID stands for the whole. That of a number doesn't."""
    return word == gpu_id or (word.startswith(("GPU-", "MIG-")) and gpu_id.startswith(word))


def listed_gpus(value: Value) -> list[str]:
    return [word.strip() for word in str(value or "").split(",") if word.strip()]


def chosen_gpus(config: Config) -> list[str]:
    """Empty where all may be used."""
    return listed_gpus(config.get("gpus") or config.get("rocm_gpus"))


def proportions(config: Config) -> tuple[float, ...]:
    parts = tuple(map(float, re.findall(r"\d+\.?\d*", str(config.get("tensor_split") or ""))))
    return parts if any(parts) else ()


def named_gpus(value: Value, facts: Facts) -> Value:
    """Numbers count the GPUs that the user's server sees, so no choice leaves an allocation."""
    if value is None:
        return None
    ids = facts.gpu_ids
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


def checked_proportions(value: Value, facts: Facts) -> Value:
    count = len(facts.gpu_ids)
    text = str(value).replace(" ", "")
    numbers = re.fullmatch(rf"\d+(\.\d+)?(,\d+(\.\d+)?){{{count - 1}}}", text)
    if value is not None and not (numbers and any(map(float, text.split(",")))):
        example = ",".join(["3", *["1"] * (count - 1)])
        raise BadInput(
            f"tensor_split takes a share for each of your {count} GPUs, in quotes, like "
            f'"{example}", not {value!r}.'
        )
    return None if value is None else text
