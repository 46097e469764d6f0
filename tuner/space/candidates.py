"""From what a space asks for to what suits this model, workload and machine."""

from dataclasses import replace

from tuner.core.sizing import MLX
from tuner.core.values import Config, Value
from tuner.knobs import KNOBS, Knob, Place, knob, setting
from tuner.knobs.facts import Facts
from tuner.space.space import Space
from tuner.space.spec import Spec

_LARGEST_CONTEXT_AT_USUAL_BATCH = 4096  # of all slots together; past it llama-server's grows


def derive(spec: Spec, facts: Facts) -> tuple[Space, list[str]]:
    """The space, and a line for each thing that was asked for and left out."""
    choices: dict[str, list[Value]] = {}
    fixed: Config = {}
    notes: list[str] = []
    placed = facts.placed
    if spec.get("num_gpu") == [0] and placed:
        facts = replace(facts, defaults=facts.defaults | {"num_gpu": 0}, edges={})
    if facts.capabilities.engine == MLX:
        notes.append("MLX takes no load options, so only other weights and runners are searched.")
        spec = {name: asked for name, asked in spec.items() if knob(name).place is Place.MODEL}
    for name, asked in spec.items():
        row = knob(name)
        if reason := _why_not(row, facts):
            if asked != "auto" or not _is_seldom_usable(row, facts):
                notes.append(f"Not searching {name}: {reason}.")
            continue
        if asked == "auto" and (reason := row.idle(facts)):
            notes.append(f"Not searching {name}: {reason}.")
            continue
        if asked == "auto":
            values = [None, *row.candidates(facts), facts.cures.get(name)]
        else:
            values = [row.check(value, facts) for value in asked]
        own = facts.baseline[name]
        values = list(dict.fromkeys(own if value is None else value for value in values))
        if row.narrow:
            values = row.narrow(values, facts, notes)
        if asked != "auto" and len(asked) == 1:
            fixed[name] = values[0]
        else:
            choices[name] = values
    varying = {"num_batch"} if _batch_varies(facts, choices, fixed) else set()
    cures = {name: value for name, value in facts.cures.items() if value in choices.get(name, [])}
    space = Space(choices, fixed, facts.baseline, _defaults(facts, varying), cures=cures)
    if not facts.capabilities.gpu:
        return space, notes
    varying |= {name for name, row in KNOBS.items() if row.settled_anew}
    space = replace(space, defaults=_defaults(facts, varying))
    return replace(space, sizing=facts.sizing, placed=placed, slow_gpu=facts.slow_gpu), notes


def _defaults(facts: Facts, varying: set[str]) -> Config:
    return {name: value for name, value in facts.defaults.items() if name not in varying}


def _batch_varies(facts: Facts, choices: dict[str, list[Value]], fixed: Config) -> bool:
    """Whether Ollama's own batch may differ between two of the configurations."""

    def largest(name: str) -> int:
        values = [facts.defaults.get(name), fixed.get(name), *choices.get(name, [])]
        return max(int(value or 1) for value in values)

    total = largest("num_ctx") * largest("num_parallel")
    return facts.capabilities.llama_server and total > _LARGEST_CONTEXT_AT_USUAL_BATCH


def _why_not(row: Knob, facts: Facts) -> str:
    if row.name in facts.held_by_client:
        return "your client sets it"
    if row.place is Place.SERVER and not facts.server_changes:
        return "it is a server setting"
    if row.needs and not row.needs.is_met(facts.capabilities):
        return row.needs.why_not
    if facts.clients > 1 and knob(setting(row.name)).remembers_answers:
        return "under load the same few requests come again, and it would remember their answers"
    return ""


def _is_seldom_usable(row: Knob, facts: Facts) -> bool:
    """Whether it needs what this setup lacks, like most. `auto` then skips it without a word."""
    return bool(row.needs and not row.needs.usual and not row.needs.is_met(facts.capabilities))
