from typing import Any

import click

from tuner.cli.shared import json_option, print_json
from tuner.core.errors import BadInput

_TOKENS = click.IntRange(1, 2**30)


@click.command("plan")
@click.option(
    "--model",
    metavar="M",
    help="A well-known name, a model in your Ollama, a GGUF file, or a folder with a config.json.",
)
@click.option(
    "--quantization",
    metavar="TYPE",
    help="The one to explain. Default: the model's own, else q4_K_M.",
)
@click.option(
    "--gpus",
    metavar="CARDS",
    help='Such as "4xH100 PCIe", "RTX 4090 + RTX 3060", "2x 32GB 900GB/s 120TFLOPS" or "none". '
    "Default: this machine's.",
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
    help="The speed of main memory, for what doesn't fit on a GPU. Default: 60.",
)
@click.option("--ollama", metavar="PATH", help="The program to ask for this machine's GPUs.")
@click.option("--list", "listing", is_flag=True, help="Show the known cards and models.")
@json_option
def command(listing: bool, as_json: bool, **options: Any) -> None:
    """Estimate what fits and how fast it runs, without loading anything.

    \b
    Example:
      tune plan --model llama3.1:405b --gpus 4xH100 --prompt-tokens 8000
    """
    from tuner.commands import plan
    from tuner.report.plan import known, known_screen, plan_screen
    from tuner.report.screen import show

    if listing:
        print_json(known()) if as_json else show(known_screen())
        return
    if options["model"] is None:
        raise BadInput("Name a model with --model. `tune plan --list` shows well-known ones.")
    made = plan.plan(**options)
    print_json(plan.as_json(made)) if as_json else show(plan_screen(made))
