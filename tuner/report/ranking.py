"""Several models on one machine, and the commands that start the one to try."""

import math
import os
import re
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from tuner.estimate.ranking import READABLE_TPS, Ranking
from tuner.report import plan_words as words
from tuner.report.screen import steps, table


def ranking_screen(ranking: Ranking) -> list[RenderableType]:
    question = ranking.question
    whose = "your models" if ranking.installed else "well-known models"
    heading = Text(f"Estimates for {whose} on {words.machine(question)}", "bold")
    rows = table("model", "GiB>", "fits", "up to context>", "answer/s>", "likely")
    for row in ranking.rows:
        chosen = ranking.choice and ranking.choice.subject is row.subject
        weights, fits, context, _, *speeds, _ = words.cells(row.estimate, row.subject)
        if row.estimate.limit == "spill":
            fits, context = f"spills {math.ceil(row.estimate.main_memory_gib or 0)} GiB", ""
        name = row.subject.label.removesuffix(":latest")
        rows.add_row(name, weights, fits, context, *speeds, style="bold" * bool(chosen))
    notes = [
        words.RANGES,
        *_spills(ranking),
        *words.assumptions(question, [row.estimate for row in ranking.rows]),
        *_left_out(ranking),
    ]
    caveats = [Text(caveat, "yellow") for caveat in words.odd_cards(question)]
    parts: list[RenderableType] = [heading, *caveats, Text(words.call(question)), "", rows, ""]
    return [*parts, Text(" ".join(notes), "dim"), "", *_next_steps(ranking)]


def commands(ranking: Ranking) -> list[str]:
    """They make a copy of the suggested model that has the context, and share its weights."""
    choice = ranking.choice
    if not choice or not (tag := choice.subject.tag) or _is_other_quantization(ranking):
        return []
    lines = [f"FROM {tag}", f"PARAMETER num_ctx {ranking.context}"]
    if choice.estimate.needs_num_gpu:
        lines.append(f"PARAMETER num_gpu {choice.estimate.layers_on_gpu}")
    stem = re.sub(r"[^\w.-]", "-", tag.rpartition("/")[2].removesuffix(":latest"))
    length = f"{ranking.context // 1024}k" if ranking.context % 1024 == 0 else ranking.context
    name = f"{stem}-{length}"
    if os.name == "nt":
        write = f"Set-Content {name}.Modelfile " + ", ".join(f"'{line}'" for line in lines)
    else:
        write = "printf '" + "".join(rf"{line}\n" for line in lines) + f"' > {name}.Modelfile"
    pull = [] if choice.subject.installed else [f"ollama pull {tag}"]
    return [*pull, write, f"ollama create {name} -f {name}.Modelfile", f"ollama run {name}"]


def _is_other_quantization(ranking: Ranking) -> bool:
    choice = ranking.choice
    return bool(choice and choice.estimate.quantization != choice.subject.usual_quantization)


def _spills(ranking: Ranking) -> Iterator[str]:
    if any(row.estimate.limit == "spill" for row in ranking.rows):
        yield "What spills needs that much main memory."
    yield from words.beyond_the_cards(ranking.question, [row.estimate for row in ranking.rows])


def _left_out(ranking: Ranking) -> Iterator[str]:
    if ranking.left_out:
        yield f"Left out, as they can't answer such a call here: {', '.join(ranking.left_out)}."
    if ranking.installed:
        yield "--well-known ranks models that you could pull."


def _next_steps(ranking: Ranking) -> Iterator[RenderableType]:
    if not (choice := ranking.choice):
        yield Text("None of them can run this call here. Try a shorter one, or a smaller model.")
        return
    label, estimate = choice.subject.label, choice.estimate
    if not estimate.fits:
        why = f"None fits, and {label} should be the fastest."
    elif (estimate.decode_tps or READABLE_TPS) < READABLE_TPS:
        why = f"All are slow here, and {label} should be the fastest."
    else:
        why = f"{label} is the largest that fits well and answers as fast as you read."
    server = " ".join(words.server_settings(ranking.question))
    if pasted := commands(ranking):
        what = f"{server} To run it with a context of {ranking.context}:"
        yield from steps([(f"{why} {what.lstrip()}", pasted)])
    else:
        yield Text(f"{why} Look for its {estimate.quantization} tag in Ollama's library.")
