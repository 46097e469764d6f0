"""The lines to change in the user's own Modelfile."""

from tuner.export.handover import Handover
from tuner.models.modelfile_layers import parameter_lines, tidied
from tuner.ollama.modelfile import Instruction, parse, write


def edits(handover: Handover) -> list[str]:
    """Empty where the model didn't come from a Modelfile."""
    if not (own := handover.model_source.modelfile):
        return []
    tuned = {name: parameter_lines(name, value)[0] for name, value in handover.parameters.items()}
    lines, replaced = [], set()
    for item in parse(own.text, own.path):
        line = tidied(item.instruction)[0]
        if line.keyword == "PARAMETER" and line.name in tuned:
            lines.append(f"line {item.line}: {_text(line)}  →  {_text(tuned[line.name])}")
            replaced.add(line.name)
        elif line.keyword == "FROM" and not handover.has_own_weights:
            weights = handover.trial.config["quantization"]
            lines.append(f"line {item.line}: FROM  →  the {weights} weights, as in the new file")
    return lines + [f"add: {_text(line)}" for name, line in tuned.items() if name not in replaced]


def _text(line: Instruction) -> str:
    return write(line)[0]
