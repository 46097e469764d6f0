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
    enables: bool = False  # some value of another knob runs only with this on


KNOBS = {
    knob.name: knob
    for knob in (
        Knob("num_ctx", int, Place.REQUEST, Cost.RELOAD, needs="load options"),
        Knob("num_batch", int, Place.REQUEST, Cost.RELOAD, needs="load options"),
        Knob("num_gpu", int, Place.REQUEST, Cost.RELOAD, needs="gpu", minimum=-1),
        Knob("num_thread", int, Place.REQUEST, Cost.RELOAD, needs="load options"),
        Knob("quantization", str, Place.MODEL, Cost.BUILD, changes_answers=True),
        Knob("runner", str, Place.MODEL, Cost.RELOAD, needs="runners", changes_answers=True),
        Knob(
            "flash_attention",
            bool,
            Place.SERVER,
            Cost.RESTART,
            variable="OLLAMA_FLASH_ATTENTION",
            needs="flash attention",
            enables=True,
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
        Knob("use_mmap", bool, Place.REQUEST, Cost.RELOAD, needs="memory mapping"),
        Knob("gpus", str, Place.SERVER, Cost.RESTART, "CUDA_VISIBLE_DEVICES", "NVIDIA cards"),
        Knob("rocm_gpus", str, Place.SERVER, Cost.RESTART, "ROCR_VISIBLE_DEVICES", "AMD cards"),
        Knob(
            "sched_spread",
            bool,
            Place.SERVER,
            Cost.RESTART,
            "OLLAMA_SCHED_SPREAD",
            "cards",
            enables=True,
        ),
        Knob("main_gpu", int, Place.REQUEST, Cost.RELOAD, needs="splits", minimum=0),
        Knob(
            "split_mode",
            str,
            Place.SERVER,
            Cost.RESTART,
            variable="LLAMA_ARG_SPLIT_MODE",
            needs="splits",
            values=("layer", "row", "tensor"),
        ),
        Knob("tensor_split", str, Place.SERVER, Cost.RESTART, "LLAMA_ARG_TENSOR_SPLIT", "splits"),
        Knob("cpu_moe_layers", int, Place.SERVER, Cost.RESTART, "LLAMA_ARG_N_CPU_MOE", "experts"),
        Knob("draft_num_predict", int, Place.REQUEST, Cost.RELOAD, needs="drafts", minimum=0),
        Knob(
            "speculation",
            str,
            Place.SERVER,
            Cost.RESTART,
            variable="LLAMA_ARG_SPEC_TYPE",
            needs="speculation",
            values=("none", "ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod"),
        ),
    )
}


def setting(name: str) -> str:
    """The row that `env.NAME` is another spelling of, or else the name itself."""
    return next((n for n, row in KNOBS.items() if ENV_PREFIX + row.variable == name), name)


def knob(name: str) -> Knob:
    """A row of the table, or one made for `env.NAME`."""
    if name.startswith(ENV_PREFIX):
        # Nothing is known about an arbitrary variable, so it may change the answers.
        variable = name.removeprefix(ENV_PREFIX)
        return Knob(name, str, Place.SERVER, Cost.RESTART, variable, changes_answers=True)
    return KNOBS[name]
