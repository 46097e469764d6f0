"""Which weights run, and on which runner."""

import os
from pathlib import Path

from tuner.core.errors import BadInput
from tuner.core.quantization import canonical
from tuner.core.values import Value
from tuner.knobs.definition import Knob, Need, Place, Prior, Proposal
from tuner.knobs.facts import Facts


def file_or_name(text: str, folder: Path) -> str:
    # pathlib raises for an unknown user, and for a long name.
    file = folder / os.path.expanduser(text)  # noqa: PTH111
    is_file = os.path.isfile(file)  # noqa: PTH113
    return str(file.absolute()) if is_file else text


QUANTIZATION = Knob(
    "quantization",
    str,
    Place.MODEL,
    "The weights, as a type such as `q8_0`, another model's name or a GGUF file.",
    builds=True,
    auto=lambda facts: [*facts.quantizations, *facts.edges.get("quantization", [])],
    from_text=lambda text, folder: canonical(text) or file_or_name(text, folder),
    always_known=True,
    changes_answers=True,
    takes_memory=True,
    same_at_any_depth=True,
    prior=Prior(0.25, 0.15),  # it hangs on which instructions the processor has
)


def _known_runner(value: Value, facts: Facts) -> Value:
    runner = None if value is None else str(value).lower()
    if runner and runner not in facts.runners:
        raise BadInput(
            f"The search space names the runner {value}. Beside Ollama's own choice, which is "
            f"written as null, this model can be tried with {', '.join(facts.runners)}."
        )
    return runner


def _asks_what_the_runner_lacks(proposal: Proposal) -> bool:
    runner = proposal.changed.get("runner")
    if runner == "mlx" and any(row.place is Place.REQUEST for row in proposal.changed_knobs):
        return True  # it takes no load options
    return bool(runner) and "quantization" in proposal.changed  # it has one model under a name


RUNNER = Knob(
    "runner",
    str,
    Place.MODEL,
    "The engine that runs the model, each with weights of its own.",
    needs=Need("a name that has a model for several runners", lambda has: has.other_runners),
    auto=lambda facts: facts.runners,
    check=_known_runner,
    excludes=_asks_what_the_runner_lacks,
    changes_answers=True,
    prior=Prior(0.4, 0.4),
)
