"""The words that the screens of `tune plan` share."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tuner.core.sizing import GIB
from tuner.core.units import show_seconds
from tuner.estimate.cards import specification
from tuner.estimate.plan import Estimate, Question, Subject

RANGES = (
    "Nothing was measured. Eight in ten published runs of the same kind fall in the likely range."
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
    host, spills = question.host, any(row.limit == "spill" for row in rows)
    shares = any(card.shared_bytes for card in question.cards)
    if question.cards and not spills and not (shares and "bandwidth" in host.assumed):
        return
    taken = [f"{host.cores} cores"] * ("cores" in host.assumed and (spills or not question.cards))
    taken += [f"main memory of {host.bandwidth:g} GB/s"] * ("bandwidth" in host.assumed)
    taken += ["enough of it"] * (host.memory_bytes is None and "bandwidth" in host.assumed)
    if taken:
        listed = " and ".join(filter(None, [", ".join(taken[:-1]), taken[-1]]))
        fix = "--memory-bandwidth" if question.own_machine else '--cpu "16 cores 64GB DDR5-6000"'
        yield f"The machine is taken to have {listed}; an option like {fix} changes that."
    elif host.memory_bytes is None:
        yield "The machine is taken to have enough main memory; add its size to --cpu."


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
