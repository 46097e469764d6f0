"""The knob table. The YAML reader, the search and the exporters all read it."""

from dataclasses import dataclass
from enum import Enum, IntEnum

ENV_PREFIX = "env."


class Place(Enum):
    """Where a knob is set."""

    REQUEST = "request option"
    SERVER = "server variable"
    MODEL = "model"


class Cost(IntEnum):
    """What it takes for a change to apply."""

    RELOAD = 1
    RESTART = 2
    BUILD = 3


@dataclass(frozen=True)
class Knob:
    name: str
    type: type[int] | type[bool] | type[str]
    place: Place
    cost: Cost
    variable: str = ""
    needs: str = ""  # an ability that the server must have; see ollama/abilities.py
    changes_answers: bool = False
    minimum: int = 1
    values: tuple[str, ...] = ()


KNOBS = {
    knob.name: knob
    for knob in (
        Knob("num_ctx", int, Place.REQUEST, Cost.RELOAD, needs="load options"),
        Knob("num_batch", int, Place.REQUEST, Cost.RELOAD, needs="load options"),
        Knob("num_gpu", int, Place.REQUEST, Cost.RELOAD, needs="gpu", minimum=-1),
        Knob("num_thread", int, Place.REQUEST, Cost.RELOAD, needs="load options"),
        Knob("quantization", str, Place.MODEL, Cost.BUILD, changes_answers=True),
        Knob(
            "flash_attention",
            bool,
            Place.SERVER,
            Cost.RESTART,
            variable="OLLAMA_FLASH_ATTENTION",
            needs="flash attention",
        ),
        Knob(
            "kv_cache_type",
            str,
            Place.SERVER,
            Cost.RESTART,
            variable="OLLAMA_KV_CACHE_TYPE",
            needs="flash attention",
            changes_answers=True,
            values=("f16", "q8_0", "q4_0"),
        ),
        Knob("num_parallel", int, Place.SERVER, Cost.RESTART, variable="OLLAMA_NUM_PARALLEL"),
    )
}


def knob(name: str) -> Knob:
    """A row of the table, or one made for `env.NAME`."""
    if name.startswith(ENV_PREFIX):
        # Nothing is known about an arbitrary variable, so it may change the answers.
        variable = name.removeprefix(ENV_PREFIX)
        return Knob(name, str, Place.SERVER, Cost.RESTART, variable, changes_answers=True)
    return KNOBS[name]
