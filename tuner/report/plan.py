"""A plan on one screen."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from tuner.core.sizing import GIB
from tuner.core.units import show_seconds
from tuner.estimate.cards import TABLE
from tuner.estimate.models import MODELS
from tuner.estimate.plan import Estimate, Plan
from tuner.estimate.speed import ANSWER_ERROR, PROMPT_ERROR
from tuner.report.screen import table


def plan_screen(plan: Plan) -> list[RenderableType]:
    question, settings = plan.question, plan.question.settings
    if plan.shape is None:
        unknown = f"Unknown: there is no estimate for the architecture {plan.architecture!r}."
        return [Text(unknown, "bold"), Text("`tune` can still measure this model.")]
    counts = Counter(card.name for card in question.cards)
    where = " + ".join(f"{n}× {name}" if n > 1 else name for name, n in counts.items())
    memory = sum(card.memory_bytes for card in question.cards) or question.memory_bytes or 0
    heading = f"Estimates for {plan.model} on {where or 'this CPU'} ({memory / GIB:.0f} GiB)"
    call = (
        f"A prompt of {question.prompt_tokens} tokens and an answer of {question.answer_tokens}, "
        f"in a context of {settings.context}. Its {settings.cache_type} cache takes "
        f"{plan.chosen.kv_gib:.2f} GiB."
    )
    rows = table("", "GiB>", "fits", "up to context>", "prompt/s>", "answer/s>", "call>")
    for row in plan.compared:
        rows.add_row(
            row.quantization,
            f"{row.weights_gib:.1f}",
            _fits(row, plan),
            str(row.largest_context or ""),
            f"{row.prefill_tps:.0f}" if row.prefill_tps else "",
            f"{row.decode_tps:.1f}" if row.decode_tps else "",
            show_seconds(row.seconds) if row.seconds else "",
            style="bold" if row is plan.chosen else "",
        )
    limits, errors = Text(" ".join(_limits(plan))), Text(" ".join(_errors(plan)), "dim")
    return [Text(heading, "bold"), Text(call), "", rows, "", limits, "", errors]


def known() -> dict[str, Any]:
    figures = ("memory_gb", "bandwidth_gb_s", "tflops")
    cards = {name: dict(zip(figures, row, strict=True)) for name, row in TABLE.items()}
    return {"gpus": cards, "models": sorted(MODELS)}


def known_screen() -> list[RenderableType]:
    cards = table("card", "GB>", "GB/s>", "TFLOPS>")
    for name, figures in TABLE.items():
        cards.add_row(name, *(f"{figure:g}" for figure in figures))
    other = 'For another size of a card, add it: "RTX 4060 Ti 8GB", "M4 Max 128GB".'
    return [cards, "", Text(other), "", Text(f"Models: {', '.join(sorted(MODELS))}.")]


def _fits(row: Estimate, plan: Plan) -> str:
    if row.fits:
        return "with num_gpu" if row.needs_num_gpu else "yes"
    if row.limit == "capacity" or not plan.shape:
        return "no"
    if row.expert_layers_on_cpu and (row.layers_on_gpu or 0) > plan.shape.layers:
        return "not all experts"
    return f"{row.layers_on_gpu}/{plan.shape.layers + 1} layers"


def _limits(plan: Plan) -> Iterator[str]:
    row, cards = plan.chosen, plan.question.cards
    if row.limit == "capacity":
        yield f"{row.quantization} needs {row.main_memory_gib:.0f} GiB of main memory, which is"
        yield "more than this machine has."
        return
    if row.needs_num_gpu:
        yield f"Ollama would keep some layers off the GPU, but num_gpu {row.layers_on_gpu} fits."
    if row.seconds is None:
        unknown = next(card.name for card in cards if not card.bandwidth)
        yield f"The speed is unknown, as the {unknown} is not in the table. Give its figures,"
        yield 'like --gpus "16GB 450GB/s 40TFLOPS".'
        return
    prompt, answer = show_seconds(row.prompt_seconds or 0), show_seconds(row.answer_seconds or 0)
    yield f"At {row.quantization}, once loaded, the prompt takes {prompt} and the answer {answer}."
    if row.limit == "spill":
        yield f"GPU memory limits it: {row.main_memory_gib:.1f} GiB go to main memory."
        if fitting := next((other for other in plan.compared if other.fits), None):
            yield f"{fitting.quantization} fits, but may change the answers."
    elif row.limit == "arithmetic":
        yield "Arithmetic limits it: the time grows with the prompt and the model."
    else:
        yield "Memory bandwidth limits it: each token of the answer reads the weights again."
        if row.decode_limit_tps:
            yield f"At nominal bandwidth that allows {row.decode_limit_tps:.0f} tokens/s."
    if row.fits and (used := len(row.layers_by_gpu or [])) > 1:
        layers = ", ".join(map(str, row.layers_by_gpu or []))
        yield f"The cards hold {layers} layers and take turns, so while it answers each is"
        yield f"about {1 / used:.0%} busy."
    elif row.fits and len(cards) > 1:
        yield "One card holds it all, and Ollama leaves the others idle."


def _errors(plan: Plan) -> Iterator[str]:
    yield "Nothing was measured. Against published runs wholly on NVIDIA cards, the median error"
    yield f"is {ANSWER_ERROR[0]:.0%} for the answer and {PROMPT_ERROR[0]:.0%} for the prompt; one"
    yield f"in ten is off by over {ANSWER_ERROR[1]:.0%} and {PROMPT_ERROR[1]:.0%}. Sizes are"
    yield "within 3%. Other makes and experts are unchecked."
    if not plan.question.cards or any(row.limit == "spill" for row in plan.compared):
        yield f"Main memory is taken to give {plan.question.host.bandwidth:g} GB/s, and speeds"
        yield "that use it are rough; --memory-bandwidth sets that."
