"""From what a space asks for to what suits this model, workload and machine."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tuner.core.config import Config, Value
from tuner.core.errors import BadInput
from tuner.core.knobs import Place, knob, setting
from tuner.core.sizing import LLAMA_SERVER, MLX, Sizing
from tuner.space.gpus import checked_proportions, named_gpus
from tuner.space.space import Space
from tuner.space.spec import Spec

# Ollama settles these anew for each configuration, so the baseline's say nothing of another's.
_PLACED_ANEW = {
    "num_gpu",
    "gpus",
    "rocm_gpus",
    "sched_spread",
    "main_gpu",
    "tensor_split",
    "cpu_moe_layers",
}
# For the abilities that most setups lack. A preset's `auto` skips them without a word.
_NEEDS = {
    "memory mapping": "this model's runner never maps its file",
    "cards": "it takes several GPUs",
    "NVIDIA cards": "it takes several NVIDIA GPUs",
    "AMD cards": "it takes several AMD GPUs",
    "splits": "it takes several GPUs, and Ollama 0.30 or later",
    "experts": "it takes a GPU, a model with experts, and Ollama 0.30 or later",
    "drafts": "it takes a model that can draft tokens, and Ollama 0.30 or later",
    "speculation": "it takes Ollama 0.30 or later",
    "runners": "it takes a name that has a model for several runners",
}
_LARGEST_CONTEXT_AT_USUAL_BATCH = 4096  # of all slots together; past it llama-server's grows


@dataclass(frozen=True)
class Facts:
    baseline: Config
    defaults: Config
    prompt_tokens: int
    context_needed: int
    context_floor: int
    trained_context: int
    layers: int
    cores: int
    threads: int
    quantizations: list[str]
    abilities: frozenset[str]
    held_by_client: frozenset[str] = frozenset()
    server_changes: bool = True
    clients: int = 1
    engine: str = ""
    smallest_context: int = 0  # to which Ollama raises any other
    slow_gpu: bool = False
    spilled_experts: bool = False
    runners: tuple[str, ...] = ()  # other than the one that Ollama chooses
    gpu_ids: tuple[str, ...] = ()
    sizing: Sizing | None = None
    edges: dict[str, list[Value]] = field(
        default_factory=dict
    )  # estimated, where there is a sizing

    @property
    def placed(self) -> int:
        return int(self.defaults.get("num_gpu") or 0)


def roomy_context(needed: int, trained: int) -> int:
    """A context with room for prompts half as long again as the sample."""
    return min(math.ceil(needed * 1.5 / 1024) * 1024, trained)


def derive(spec: Spec, facts: Facts) -> tuple[Space, list[str]]:
    """The space, and a line for each thing that was asked for and left out."""
    choices: dict[str, list[Value]] = {}
    fixed: Config = {}
    notes, placed = [], facts.placed
    if spec.get("num_gpu") == [0] and placed:
        facts = replace(facts, defaults=facts.defaults | {"num_gpu": 0}, edges={})
    if facts.engine == MLX:
        notes.append("MLX takes no load options, so only other weights and runners are searched.")
        spec = {name: asked for name, asked in spec.items() if knob(name).place is Place.MODEL}
    for name, asked in spec.items():
        if reason := _why_not(name, facts):
            if asked != "auto" or knob(name).needs not in {*_NEEDS} - facts.abilities:
                notes.append(f"Not searching {name}: {reason}.")
            continue
        own = facts.baseline[name]
        values = [None, *_AUTO[name](facts)] if asked == "auto" else _spelled(name, asked, facts)
        values = list(dict.fromkeys(own if value is None else value for value in values))
        if name == "num_ctx":
            values = _contexts_that_hold(values, facts, notes)
        if asked != "auto" and len(asked) == 1:
            fixed[name] = values[0]
        else:
            choices[name] = values
    varying = {"num_batch"} if _batch_varies(facts, choices, fixed) else set()
    if "gpu" not in facts.abilities:
        return Space(choices, fixed, facts.baseline, _defaults(facts, varying)), notes
    defaults = _defaults(facts, varying | _PLACED_ANEW)
    space = Space(choices, fixed, facts.baseline, defaults, facts.sizing, placed, facts.slow_gpu)
    return space, notes


def _defaults(facts: Facts, varying: set[str]) -> Config:
    return {name: value for name, value in facts.defaults.items() if name not in varying}


def _batch_varies(facts: Facts, choices: dict[str, list[Value]], fixed: Config) -> bool:
    """Whether Ollama's own batch may differ between two of the configurations."""

    def largest(name: str) -> int:
        values = [facts.defaults.get(name), fixed.get(name), *choices.get(name, [])]
        return max(int(value or 1) for value in values)

    total = largest("num_ctx") * largest("num_parallel")
    return facts.engine == LLAMA_SERVER and total > _LARGEST_CONTEXT_AT_USUAL_BATCH


def _spelled(name: str, values: list[Value], facts: Facts) -> list[Value]:
    if name in ("gpus", "rocm_gpus"):
        return [named_gpus(value, facts.gpu_ids) for value in values]
    if name == "runner":
        return [_known_runner(value, facts) for value in values]
    if name == "tensor_split":
        return [checked_proportions(value, len(facts.gpu_ids)) for value in values]
    return [None if value == -1 and facts.baseline[name] is None else value for value in values]


def _known_runner(value: Value, facts: Facts) -> Value:
    runner = None if value is None else str(value).lower()
    if runner and runner not in facts.runners:
        raise BadInput(
            f"The search space names the runner {value}. Beside Ollama's own choice, which is "
            f"written as null, this model can be tried with {', '.join(facts.runners)}."
        )
    return runner


def _why_not(name: str, facts: Facts) -> str:
    row = knob(name)
    if name in facts.held_by_client:
        return "your client sets it"
    if row.place is Place.SERVER and not facts.server_changes:
        return "it is a server setting"
    if row.needs and row.needs not in facts.abilities:
        if row.needs == "gpu":
            return "Ollama found no GPU"
        return _NEEDS.get(row.needs, f"this Ollama has no {row.needs} for this model and hardware")
    if facts.clients > 1 and setting(name) == "speculation":
        return "under load the same few requests come again, and it would remember their answers"
    return ""


def _contexts_that_hold(values: list[Value], facts: Facts, notes: list[str]) -> list[Value]:
    low, high = facts.context_floor, facts.trained_context
    own = facts.baseline["num_ctx"]
    kept = [v for v in values if v == own or (isinstance(v, int) and low <= v <= high)]
    bounds = f"the context must be from {low} to {high} tokens for this workload and model"
    if not kept:
        raise BadInput(f"No num_ctx in the search space will do: {bounds}. Use `num_ctx: auto`.")
    if dropped := [str(value) for value in values if value not in kept]:
        notes.append(f"Not trying num_ctx {', '.join(dropped)}: {bounds}.")
    return kept


def _contexts(facts: Facts) -> list[Value]:
    current = int(facts.defaults.get("num_ctx") or 0)
    smallest = max(roomy_context(facts.context_needed, facts.trained_context), facts.context_floor)
    sizes = {smallest, smallest * 4, smallest * 16, *_edge("num_ctx", facts)}
    sizes = {max(size, facts.smallest_context) for size in sizes}
    return [size for size in sorted(sizes) if size < current]


def _batches(facts: Facts) -> list[Value]:
    sizes = {32, 64, 128, 256, 512, 1024, 2048}
    if facts.placed and not facts.slow_gpu:
        sizes = sizes - {32, 64} | {*_edge("num_batch", facts)}  # too small to keep a GPU busy
    # Once a batch holds all prompts in flight, a larger one only takes memory.
    return [size for size in sorted(sizes) if size < 2 * facts.prompt_tokens * facts.clients]


def _slot_counts(facts: Facts) -> list[Value]:
    """A slot beyond the clients stays empty."""
    doublings = (1 << shift for shift in range(facts.clients.bit_length()))
    return list(dict.fromkeys([*doublings, facts.clients]))


def _layer_counts(facts: Facts) -> list[Value]:
    automatic: list[Value] = [-1] if facts.baseline["num_gpu"] not in (None, -1) else []
    if facts.slow_gpu:
        return [*automatic, 0]
    if facts.placed >= facts.layers:
        return [*automatic, *_edge("num_gpu", facts)]
    if facts.sizing:
        return [*automatic, *sorted({*_edge("num_gpu", facts), facts.layers})]
    # Automatic placement keeps a margin, so a few more layers often fit.
    steps = (1, max(facts.layers // 16, 2), max(facts.layers // 8, 3), facts.layers)
    return [*automatic, *(min(facts.placed + step, facts.layers) for step in steps)]


def _edge(name: str, facts: Facts) -> list[int]:
    return [int(value or 0) for value in facts.edges.get(name, [])]


def _gpu_subsets(facts: Facts) -> list[Value]:
    ids = facts.gpu_ids
    return facts.edges.get("gpus", [*ids[:2], ",".join(ids[: len(ids) // 2])])


def _thread_counts(facts: Facts) -> list[Value]:
    cpu_works = facts.slow_gpu or facts.spilled_experts or facts.defaults.get("cpu_moe_layers")
    if facts.placed >= facts.layers and not cpu_works:
        return []  # the GPUs do all the work
    counts = {facts.cores // 2, facts.cores * 3 // 4, facts.cores, facts.threads}
    return [count for count in sorted(counts) if count]


_AUTO: dict[str, Callable[[Facts], list[Value]]] = {
    "num_ctx": _contexts,
    "num_batch": _batches,
    "num_gpu": _layer_counts,
    "num_thread": _thread_counts,
    "quantization": lambda facts: list(facts.quantizations),
    "runner": lambda facts: list(facts.runners),
    "flash_attention": lambda facts: [True, False],
    "kv_cache_type": lambda facts: list(knob("kv_cache_type").values),
    "num_parallel": _slot_counts,
    "use_mmap": lambda facts: [True, False],
    "gpus": _gpu_subsets,
    "rocm_gpus": _gpu_subsets,
    "sched_spread": lambda facts: (
        [False] if facts.baseline["sched_spread"] else facts.edges.get("sched_spread", [True])
    ),
    "main_gpu": lambda facts: facts.edges.get("main_gpu", [0, 1]),
    "split_mode": lambda facts: ["layer", "tensor"],  # `row` no longer loads on CUDA or ROCm
    "tensor_split": lambda facts: facts.edges.get("tensor_split", []),
    "cpu_moe_layers": lambda facts: facts.edges.get("cpu_moe_layers", []),
    "draft_num_predict": lambda facts: [0, 2, 4, 8],
    "speculation": lambda facts: ["none", "ngram-simple", "ngram-mod"],
}
