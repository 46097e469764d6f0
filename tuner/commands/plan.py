"""What would fit, and how fast it would run. No weights are loaded or downloaded."""

import json
import math
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError, did_you_mean
from tuner.core.progress import Progress
from tuner.core.quantization import bits, canonical, known_names, type_in
from tuner.core.sizing import Card, Shape, Weights
from tuner.estimate import cards, shapes, weights
from tuner.estimate.memory import Settings
from tuner.estimate.models import MODELS, find_model
from tuner.estimate.plan import CONTEXT_STEP, Estimate, Plan, Question, estimate
from tuner.estimate.speed import ANSWER_ERROR, MAIN_MEMORY_GB_S, PROMPT_ERROR, Host
from tuner.hardware import cpu, gpu
from tuner.ollama import gguf
from tuner.ollama.devices import working_together
from tuner.ollama.errors import OllamaError
from tuner.ollama.installation import APP_PROGRAMS, Installation, find_installation
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess
from tuner.ollama.store import Store
from tuner.servers.read_back_gpus import sized
from tuner.system.files import read_text

COMPARED = ("f16", "q8_0", "q6_K", "q5_K_M", "q4_K_M", "q3_K_M", "q2_K")


@dataclass(frozen=True)
class _Model:
    label: str
    architecture: str
    shape: Shape | None
    quantization: str | None = None
    weights: Weights | None = None  # of that quantization, where its file was read


def plan(
    *,
    model: str,
    quantization: str | None,
    gpus: str | None,
    prompt_tokens: int,
    answer_tokens: int,
    context: int | None,
    kv_cache_type: str,
    flash_attention: bool,
    memory_bandwidth: float | None,
    ollama: str | None,
) -> Plan:
    if quantization is not None and not canonical(quantization):
        raise BadInput(
            f"There is no quantization {quantization}.{did_you_mean(quantization, known_names())} "
            f"The usual ones are {', '.join(COMPARED)}."
        )
    if kv_cache_type != "f16" and not flash_attention:
        raise BadInput(f"A {kv_cache_type} cache needs flash attention. Leave one of them out.")
    found = _find(model)
    on = _own_cards(ollama) if gpus is None else cards.described(gpus)
    context = _context(found, prompt_tokens + answer_tokens, context)
    question = Question(
        cards=on,
        host=Host(cpu.cores(), memory_bandwidth or MAIN_MEMORY_GB_S),
        memory_bytes=None if on and gpus else psutil.virtual_memory().total,
        settings=Settings(context, cache_type=kv_cache_type, flash_attention=flash_attention),
        prompt_tokens=prompt_tokens,
        answer_tokens=answer_tokens,
    )
    shape, usual = found.shape, "mxfp4" if found.architecture == "gptoss" else "q4_K_M"
    chosen = canonical(quantization or "") or found.quantization or usual
    if shape is None:
        return Plan(found.label, found.architecture, None, question, Estimate(chosen), [])

    def at(kind: str) -> Estimate:
        exact = found.weights if kind == found.quantization else None
        return estimate(shape, exact or weights.from_shape(shape, kind), kind, question)

    kinds = sorted({chosen, *COMPARED}, key=lambda kind: (-bits(kind), kind))
    rows = [at(kind) for kind in kinds]
    return Plan(found.label, found.architecture, shape, question, rows[kinds.index(chosen)], rows)


def as_json(made: Plan) -> dict[str, Any]:
    question = made.question
    return {
        **asdict(made.chosen),
        "estimated": True,
        "model": made.model,
        "architecture": made.architecture,
        "layers": made.shape and made.shape.layers + 1,
        "gpus": [card.name for card in question.cards],
        "prompt_tokens": question.prompt_tokens,
        "answer_tokens": question.answer_tokens,
        "context": question.settings.context,
        "kv_cache_type": question.settings.cache_type,
        "median_error": {"prefill_tps": PROMPT_ERROR[0], "decode_tps": ANSWER_ERROR[0]},
        "quantizations": [asdict(row) for row in made.compared],
    }


def _context(model: _Model, needed: int, asked: int | None) -> int:
    trained = (model.shape and model.shape.trained_context) or 2**30
    if max(needed, asked or 0) > trained:
        what = "--context" if needed <= trained else "--prompt-tokens or --answer-tokens"
        raise BadInput(f"{model.label} holds {trained} tokens at most. Lower {what}.")
    if asked is not None and asked < needed:
        raise BadInput(
            f"The prompt and answer take {needed} tokens, and a context of {asked} would cut "
            "them. Raise --context, or lower --prompt-tokens or --answer-tokens."
        )
    return asked or min(math.ceil(needed / CONTEXT_STEP) * CONTEXT_STEP, trained)


def _installation() -> Installation:
    # Only its store and settings are wanted. Naming a program keeps one from being fetched.
    return find_installation(sys.executable, Progress())


def _find(name: str) -> _Model:
    path = Path(name).expanduser()
    with suppress(OSError):  # a name can be too long for a path
        if name and path.is_file() and gguf.is_gguf(path):
            return _from_header(name, gguf.read_header(path))
        if name and path.exists():
            return _from_config(name, path / "config.json" if path.is_dir() else path)
    stored = None
    with suppress(TunerError):  # the table needs no store
        stored = Store(_installation().store, users=True).find(name)
    if stored and not stored.runs_on_mlx:
        return _from_header(stored.label, stored.header)
    if not (known := find_model(name)) and stored:
        raise BadInput(
            f"{stored.label} runs on MLX, and there are estimates for GGUF models only. Name a "
            "GGUF tag of it, or give a folder with its config.json."
        )
    if not known:
        raise BadInput(
            f"{name} is no file, no model in your Ollama and no well-known model."
            f"{did_you_mean(name, MODELS)} `tune plan --list` shows those; for any other, give "
            "a folder with its config.json."
        )
    return _Model(known, MODELS[known].architecture, MODELS[known], type_in(name))


def _from_header(label: str, header: gguf.Header) -> _Model:
    shape, sizes = sized(header) or (None, None)
    return _Model(label, header.architecture, shape, header.quantization, sizes)


def _from_config(label: str, path: Path) -> _Model:
    fix = "Give --model a GGUF file, or a folder with the model's config.json from Hugging Face."
    if not path.is_file():
        raise BadInput(f"{path.parent} has no config.json. {fix}")
    try:
        config = json.loads(read_text(path, "model's config"))
        if not isinstance(config, dict) or "model_type" not in config:
            raise ValueError("it has no model_type")
        return _Model(label, str(config["model_type"]), shapes.from_config(config))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is no model's config: {error}. {fix}") from error


def _own_cards(program: str | None) -> list[Card]:
    """With all their memory, whatever is loaded now. Ollama knows the cards that NVML doesn't."""
    settings = _installation().settings
    seen = [] if program else gpu.visible_gpus(settings.get("CUDA_VISIBLE_DEVICES"))
    sizes = [(card.name, card.memory_bytes or 0) for card in seen]
    places = [program] if program else ["ollama", *APP_PROGRAMS]
    found = next(filter(None, (shutil.which(Path(p).expanduser()) for p in places)), None)
    if program and not found:
        raise BadInput(f"{program} is not a program. Give --ollama the path of `ollama`.")
    if found and not (sizes and all(size for _, size in sizes)):
        launcher = LocalLauncher(Path(found).absolute())
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
            ServerProcess(launcher, Path(home) / "models", Path(home), Deadline()) as process,
        ):
            try:
                process.start(settings)
            except OllamaError as failure:
                raise TunerError(f"{failure}\nDescribe your cards with --gpus.") from failure
            devices = process.devices()
        sizes = [(d.name, d.total_bytes) for d in working_together(devices)]
    return [
        cards.identify(name, round(size * cards.USABLE), str(number))
        for number, (name, size) in enumerate(sizes)
    ]
