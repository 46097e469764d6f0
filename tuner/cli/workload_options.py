"""The options that `run` and `compare` share."""

from typing import Any

import click

from tuner.core.errors import BadInput

prompt_option = click.option(
    "--prompt", metavar="TEXT", help="The prompt, or what goes before each prompt file."
)
prompt_file_option = click.option(
    "--prompt-file",
    "prompt_files",
    metavar="F",
    multiple=True,
    help="A file with one prompt or with requests in JSON, or a folder of such files; - is "
    "standard input. Repeat it for several.",
)
client_option = click.option(
    "--client-option",
    "client_options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=lambda ctx, param, given: _by_name(given),
    help="An option that your application sends. It is held fixed.",
)
think_option = click.option(
    "--think",
    type=click.Choice(["on", "off"], case_sensitive=False),
    callback=lambda ctx, param, word: word and word == "on",
    help="What your application sends as `think`.",
)
check_option = click.option(
    "--check",
    metavar="COMMAND",
    help="Your test of an answer, which it gets on standard input. Exit 0 passes. $TUNER_REQUEST "
    "names a file with the request.",
)
unload_option = click.option(
    "--unload", is_flag=True, help="Unload what your own server has on the GPU first."
)
study_option = click.option(
    "--study", metavar="NAME", help="The study's name. Default: derived from the inputs."
)
ollama_option = click.option(
    "--ollama", metavar="PATH", help="The Ollama program for the private server."
)
serve_command_option = click.option(
    "--serve-command",
    metavar="COMMAND",
    help="Start the private server with this command, as for Docker. The tuner fills in {port}, "
    "{env_file} and {cache}.",
)


def _by_name(assignments: tuple[str, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise BadInput(f"--client-option takes NAME=VALUE, not {assignment!r}.")
        if name != "stop" and name in found:
            raise BadInput(f"--client-option {name} is given twice. Keep one.")
        found[name] = [*found.get(name, []), value] if name == "stop" else value
    return found
