"""The words that the screens of `tune plan` share."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tuner.core.sizing import GIB
from tuner.core.units import show_seconds
from tuner.estimate.cards import doubt_about, specification
from tuner.estimate.plan import Estimate, Question, Subject

RANGES = (
    "Speeds are in tokens a second, and none was measured. Eight in ten published runs of the "
    "same kind fall in the likely range."
)


def machine(question: Question) -> str:
    cards, host = question.cards, question.host
    if not cards:
        memory = f", {host.memory_bytes / GIB:.0f} GiB" if host.memory_bytes else ""
        return f"{'this' if question.own_machine else 'a'} CPU ({host.cores} cores{memory})"
    counts = Counter(card.name for card in cards)
    names = " + ".join(f"{n}× {name}" if n > 1 else name for name, n in counts.items())
    usable = f"{sum(card.memory_bytes for card in cards) / GIB:.1f}"
    if len(cards) == 1 and cards[0].shared_bytes and host.memory_bytes:
        return f"{names} ({usable} of {host.memory_bytes / GIB:.0f} GiB for the GPU)"
    return f"{names} ({usable} GiB)"


def odd_cards(question: Question) -> Iterator[str]:
    """What was taken at the user's word, although it is probably a slip."""
    yield from filter(None, map(doubt_about, dict.fromkeys(card.name for card in question.cards)))
    if sum(bool(card.shared_bytes) for card in question.cards) > 1:
        yield "Each of these is a whole machine, and Ollama can't divide a model among machines."


def beyond_the_cards(question: Question, rows: Sequence[Estimate]) -> Iterator[str]:
    memory = sum(card.memory_bytes for card in question.cards) / GIB
    if memory and any(row.fits and (row.weights_gib or 0) > memory for row in rows):
        yield "A file can be larger than the GPU and fit, as its embeddings stay in main memory."


def call(question: Question) -> str:
    return (
        f"A prompt of {question.prompt_tokens} tokens and an answer of {question.answer_tokens}, "
        f"in a context of {question.settings.context}."
    )


def cells(row: Estimate, subject: Subject) -> list[str]:
    """The size, whether it fits, the longest context, both speeds, the range and the time."""
    return [
        f"{row.weights_gib:.1f}",
        _fits(row, subject),
        str(row.largest_context or ""),
        rate(row.prefill_tps),
        rate(row.decode_tps),
        "–".join(map(rate, row.decode_tps_range or [])),
        show_seconds(row.seconds) if row.seconds else "",
    ]


def rate(tokens_a_second: float | None) -> str:
    if not tokens_a_second:
        return ""
    return f"{tokens_a_second:.0f}" if tokens_a_second >= 9.95 else f"{tokens_a_second:.2g}"


def assumptions(question: Question, rows: Sequence[Estimate]) -> Iterator[str]:
    """Of the processor and main memory, where a figure depends on them."""
    host, cards = question.host, question.cards
    uses_cpu = not cards or any(row.limit == "spill" for row in rows)
    uses_memory = uses_cpu or any(card.shared_bytes for card in cards)
    taken = {
        f"{host.cores} cores": uses_cpu and "cores" in host.assumed,
        "enough main memory": uses_cpu and host.memory_bytes is None,
        f"{host.bandwidth:g} GB/s of memory bandwidth": uses_memory and "bandwidth" in host.assumed,
    }
    if not any(row.seconds for row in rows) or not any(taken.values()):
        return
    *others, last = (text for text, holds in taken.items() if holds)
    listed = f"{', '.join(others)} and {last}" if others else last
    yield f"The machine is taken to have {listed}."
    if question.own_machine:
        yield "--memory-bandwidth sets that."
    else:
        yield 'To say otherwise, add the like of --cpu "16 cores 64GB DDR5-6000".'


def server_settings(question: Question) -> Iterator[str]:
    """What the estimates take for granted of the server."""
    found = (specification(card.name) for card in question.cards)
    integrated = any(row and row.memory == "integrated" for row in found)
    needed = ["OLLAMA_IGPU_ENABLE=1"] * (integrated and not question.own_machine)
    if question.settings.cache_type != "f16":
        needed.append(f"OLLAMA_KV_CACHE_TYPE={question.settings.cache_type}")
    if needed:
        yield f"Ollama's server needs {' and '.join(needed)} for this."


def _fits(row: Estimate, subject: Subject) -> str:
    if row.fits:
        return "with num_gpu" if row.needs_num_gpu else "yes"
    if row.limit == "capacity" or not subject.shape:
        return "can't run"
    if row.expert_layers_on_cpu and (row.layers_on_gpu or 0) > subject.shape.layers:
        return "experts spill"
    return f"{row.layers_on_gpu}/{subject.shape.layers + 1} layers"
