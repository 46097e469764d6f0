"""From what a space asks for to what suits this model, workload and machine."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tuner.core.config import Config, Value
from tuner.core.errors import BadInput
from tuner.core.knobs import Place, knob
from tuner.space.space import Space
from tuner.space.spec import Spec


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


def roomy_context(needed: int, trained: int) -> int:
    """A context with room for prompts half as long again as the sample."""
    return min(math.ceil(needed * 1.5 / 1024) * 1024, trained)


def derive(spec: Spec, facts: Facts) -> tuple[Space, list[str]]:
    """The space, and a line for each thing that was asked for and left out."""
    choices: dict[str, list[Value]] = {}
    fixed: Config = {}
    notes = []
    for name, asked in spec.items():
        own = facts.baseline[name]
        if reason := _why_not(name, facts):
            notes.append(f"Not searching {name}: {reason}.")
            continue
        values = [None, *_AUTO[name](facts)] if asked == "auto" else asked
        values = list(dict.fromkeys(own if value is None else value for value in values))
        if name == "num_ctx":
            values = _contexts_that_hold(values, facts, notes)
        if asked != "auto" and len(asked) == 1:
            fixed[name] = values[0]
        else:
            choices[name] = values
    return Space(choices, fixed, facts.baseline, facts.defaults), notes


def _why_not(name: str, facts: Facts) -> str:
    row = knob(name)
    if name in facts.held_by_client:
        return "your client sets it"
    if row.place is Place.SERVER and not facts.server_changes:
        return "it is a server setting"
    if row.needs and row.needs not in facts.abilities:
        if row.needs == "gpu":
            return "Ollama found no GPU"
        return f"this Ollama has no {row.needs} for this model and hardware"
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
    return [size for size in (smallest, smallest * 4, smallest * 16) if size < current]


def _batches(facts: Facts) -> list[Value]:
    # Once a batch holds the whole prompt, a larger one only takes memory.
    return [size for size in (32, 64, 128, 256, 512, 1024, 2048) if size < 2 * facts.prompt_tokens]


def _layer_counts(facts: Facts) -> list[Value]:
    placed = int(facts.defaults.get("num_gpu") or 0)
    if placed >= facts.layers:
        return []
    # Automatic placement keeps a margin, so a few more layers often fit.
    steps = (1, max(facts.layers // 16, 2), max(facts.layers // 8, 3), facts.layers)
    return [min(placed + step, facts.layers) for step in steps]


def _thread_counts(facts: Facts) -> list[Value]:
    counts = {facts.cores // 2, facts.cores * 3 // 4, facts.cores, facts.threads}
    return [count for count in sorted(counts) if count]


_AUTO: dict[str, Callable[[Facts], list[Value]]] = {
    "num_ctx": _contexts,
    "num_batch": _batches,
    "num_gpu": _layer_counts,
    "num_thread": _thread_counts,
    "quantization": lambda facts: list(facts.quantizations),
    "flash_attention": lambda facts: [True, False],
    "kv_cache_type": lambda facts: list(knob("kv_cache_type").values),
    "num_parallel": lambda facts: [1],  # more slots can't speed up a lone request
}
