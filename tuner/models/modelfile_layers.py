"""Between a model's text layers and the Modelfile instructions that make them."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tuner.core.errors import BadInput, did_you_mean
from tuner.core.progress import Progress
from tuner.core.units import parse_count, parse_switch
from tuner.knobs import KNOBS, Knob, Place
from tuner.ollama.model import Layer, Model
from tuner.ollama.modelfile import Instruction, Located, doubt

_WHOLE = "num_ctx num_batch num_gpu main_gpu num_thread draft_num_predict num_keep seed num_predict"
_FRACTIONS = "top_p min_p typical_p temperature repeat_penalty presence_penalty frequency_penalty"
PARAMETER_TYPES: dict[str, type] = {
    **dict.fromkeys([*_WHOLE.split(), "top_k", "repeat_last_n"], int),
    **dict.fromkeys(_FRACTIONS.split(), float),
    "use_mmap": bool,
    "stop": str,
    **{name: row.type for name, row in KNOBS.items() if row.place is Place.REQUEST},
}
RETIRED_PARAMETERS = (
    *("penalize_newline", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mlock"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
)
IN_CONFIG = ("renderer", "parser", "requires")
# Python would also take 1_000, nan and other scripts' digits.
_SPELLINGS = {
    int: (r"[+-]?[0-9]{1,18}", "a whole number"),
    float: (r"[+-]?([0-9]{1,30}\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,2})?", "a number"),
    bool: (r"true|t|1|false|f|0", "true or false"),
}


def parameter_value(name: str, text: str) -> Any:
    """Raises ValueError with words for the user."""
    if row := next((r for r in KNOBS.values() if r.variable and name in _names(r)), None):
        raise ValueError(f"{row.variable} is a setting of the server. Name it in a search space.")
    if name not in PARAMETER_TYPES:
        raise ValueError(f"Ollama has no parameter {name}.{did_you_mean(name, PARAMETER_TYPES)}")
    kind = PARAMETER_TYPES[name]
    if kind is str:
        return text
    pattern, wanted = _SPELLINGS[kind]
    if not re.fullmatch(pattern, (text := _spelt_out(name, text)).strip(), re.IGNORECASE):
        raise ValueError(f"{name} takes {wanted}, not {text!r}.")
    return text.strip()[0] in "tT1" if kind is bool else kind(text)


def _names(row: Knob) -> tuple[str, str]:
    return row.name, row.variable.lower()


def _spelt_out(name: str, text: str) -> str:
    """`8k` and `on`, as Ollama wants them."""
    kind = PARAMETER_TYPES.get(name)
    if kind not in (int, bool) or re.fullmatch(_SPELLINGS[kind][0], text.strip(), re.IGNORECASE):
        return text
    value = parse_count(text) if kind is int else parse_switch(text)
    return text if value is None else json.dumps(value)


def shown_parameters(text: str) -> dict[str, Any]:
    """From `/api/show`, which prints each value as Go source. Retired ones are left out."""
    found: dict[str, Any] = {}
    for name, value in re.findall(r"^(\w+) +(.*)$", text, re.MULTILINE):
        with suppress(ValueError, SyntaxError):
            if name == "stop":
                found.setdefault(name, []).append(ast.literal_eval(value))  # the same escapes
            elif PARAMETER_TYPES.get(name) is int:
                found[name] = round(float(value))  # a million is 1e+06
            else:
                found[name] = parameter_value(name, value)
    return found


def tidied(instruction: Instruction) -> tuple[Instruction, str]:
    """A line as Ollama takes it, and any comment after its number. Free text keeps its #."""
    line = replace(instruction, name=instruction.name.lower())
    if line.keyword != "PARAMETER" or line.name == "stop":
        return line, ""
    value, mark, comment = line.value.partition("#")
    return replace(
        line, value=_spelt_out(line.name, value.strip() if mark else value)
    ), mark + comment


def parameter_lines(name: str, value: object) -> list[Instruction]:
    values = value if isinstance(value, list) else [value]
    return [
        Instruction("PARAMETER", v if isinstance(v, str) else json.dumps(v), name) for v in values
    ]


def instructions_of(model: Model) -> list[Instruction]:
    """All that a Modelfile needs to give this model again, bar its files."""
    found = [Instruction(x.kind.upper(), x.text()) for x in model.of_kind("template", "system")]
    found += [Instruction(n.upper(), model.config[n]) for n in IN_CONFIG if model.config.get(n)]
    found += [Instruction("CAPABILITY", name) for name in model.capabilities]
    for name, value in model.parameters.items():
        if name in PARAMETER_TYPES:  # a retired one would now be dropped or refused
            found += parameter_lines(name, value)
    for layer in model.of_kind("messages"):
        found += [Instruction("MESSAGE", m["content"], m["role"]) for m in json.loads(layer.text())]
    return found + [Instruction("LICENSE", layer.text()) for layer in model.of_kind("license")]


def apply_instructions(
    base: Model, text: str, located: Sequence[Located], source: str, progress: Progress
) -> Model:
    """What `ollama create` makes of a Modelfile's text instructions on top of `base`."""
    texts: dict[str, str] = {}
    parameters: dict[str, Any] = {}
    messages, licences, capabilities = [], [], base.capabilities
    for item in located:
        line, comment = tidied(item.instruction)
        kind, value, where = line.keyword.lower(), line.value, f"{source}, line {item.line}"
        if comment:
            progress.warn(f"{where}: Ollama allows no comment after a value. Read without it.")
        elif line != item.instruction:
            shown = f"{line.name} {value}" if kind == "parameter" else line.name
            progress.warn(f"{where}: Ollama wouldn't take this spelling. Read as `{shown}`.")
        elif words := doubt(text, item):
            progress.warn(f"{where}: {words}.")
        if kind == "parameter":
            _add_parameter(parameters, line, where, progress)
        elif kind == "message":
            messages.append({"role": line.name, "content": value})
        elif kind == "license":
            licences.append(Layer.holding(kind, value.encode()))
        elif kind == "capability":
            capabilities.append(value)
        elif kind in ("template", "system", *IN_CONFIG):
            texts[kind] = value
    texts = {kind: value for kind, value in texts.items() if value}  # an empty one unsets nothing
    config = base.config | {kind: texts.pop(kind) for kind in IN_CONFIG if kind in texts}
    if capabilities:
        config["capabilities"] = list(dict.fromkeys(capabilities))
    if parameters:
        texts["params"] = json.dumps(base.parameters | parameters, sort_keys=True)
    if messages:
        texts["messages"] = json.dumps(messages)
    kept = [layer for layer in base.layers if layer.kind not in texts]
    added = [Layer.holding(kind, value.encode()) for kind, value in texts.items()]
    return Model(source, config, kept + added + licences)


def _add_parameter(
    parameters: dict[str, Any], instruction: Instruction, where: str, progress: Progress
) -> None:
    name = instruction.name
    if name in RETIRED_PARAMETERS:
        progress.warn(f"{where}: Ollama no longer has {name}, so it is left out.")
    elif name == "stop":
        parameters.setdefault(name, []).append(instruction.value)
    else:
        try:
            parameters[name] = parameter_value(name, instruction.value)
        except ValueError as error:
            raise BadInput(f"{where}: {error}") from None
