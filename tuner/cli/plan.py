from typing import Any

import click

from tuner.cli.shared import json_option, print_json
from tuner.core.errors import BadInput

_TOKENS = click.IntRange(1, 2**30)


@click.command("plan")
@click.option(
    "--model",
    metavar="M",
    help="A well-known name, a model in your Ollama, a GGUF file, a folder with a config.json, or "
    "a size such as 30B-A3B. Without it, your models are ranked.",
)
@click.option("--well-known", is_flag=True, help="Rank well-known models instead of your own.")
@click.option(
    "--quantization",
    metavar="TYPE",
    help="The one to explain. Default: the model's own, else q4_K_M.",
)
@click.option(
    "--gpus",
    metavar="CARDS",
    help='Such as "4xH100 PCIe", "RTX 4060 Laptop", "M4 Pro 48GB", "2x 32GB 900GB/s 120TFLOPS" '
    'or "none". Default: this machine\'s, or none with --cpu.',
)
@click.option(
    "--cpu",
    metavar="TEXT",
    help='The cores and main memory of another machine, such as "8 cores 64GB DDR5-5600".',
)
@click.option(
    "--prompt-tokens", type=_TOKENS, default=1024, metavar="N", help="Prompt length. Default: 1024."
)
@click.option(
    "--answer-tokens", type=_TOKENS, default=512, metavar="N", help="Answer length. Default: 512."
)
@click.option(
    "--context",
    type=_TOKENS,
    metavar="N",
    help="Context length. Default: just enough for the call.",
)
@click.option(
    "--kv-cache-type",
    type=click.Choice(["f16", "q8_0", "q4_0"], case_sensitive=False),
    default="f16",
    help="The precision of the KV cache. Default: f16.",
)
@click.option(
    "--flash-attention",
    type=bool,
    default=True,
    metavar="on|off",
    help="Whether it is used. Default: on.",
)
@click.option(
    "--memory-bandwidth",
    type=click.FloatRange(1, 10_000),
    metavar="GB/S",
    help="The nominal speed of main memory, for what doesn't fit on a GPU. Default: 60.",
)
@click.option("--ollama", metavar="PATH", help="The program to ask for this machine's GPUs.")
@click.option("--list", "listing", is_flag=True, help="Show the known cards and models.")
@json_option
def command(
    model: str | None, well_known: bool, listing: bool, as_json: bool, **given: Any
) -> None:
    """Estimate what fits and how fast it runs, without loading anything.

    \b
    Examples:
      tune plan --gpus "RTX 4060 Laptop" --well-known
      tune plan --model llama3.1:405b --gpus 4xH100 --prompt-tokens 8000
    """
    from tuner.commands import plan
    from tuner.report.plan import caveats, known, known_screen, plan_screen
    from tuner.report.plan_words import odd_cards
    from tuner.report.ranking import commands, ranking_screen
    from tuner.report.screen import show

    if listing:
        print_json(known()) if as_json else show(known_screen())
    elif model is None:
        ranking = plan.ranking(plan.Options(**given), well_known=well_known)
        if as_json:
            said = {"commands": commands(ranking), "caveats": list(odd_cards(ranking.question))}
            print_json(plan.ranking_as_json(ranking) | said)
        else:
            show(ranking_screen(ranking))
    elif well_known:
        raise BadInput("--well-known ranks many models, and --model names one. Leave one out.")
    else:
        made = plan.plan(model, plan.Options(**given))
        if as_json:
            print_json(plan.as_json(made) | {"caveats": caveats(made)})
        else:
            show(plan_screen(made))
