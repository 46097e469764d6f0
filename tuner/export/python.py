"""The user's call, with the winner's options."""

from tuner.export.handover import Handover, comments
from tuner.knobs import config as configs


def call(handover: Handover) -> str:
    record, tag = handover.study.record, handover.model_source.tag
    # Python looks for an encoding in the first two lines, so they hold none of the user's text.
    lines = ["Run: pip install ollama, then python THIS_FILE 'your prompt'", "", *handover.header]
    if tag:
        lines.append("Install: send these options with each call. Undo: leave them out.")
    else:
        name = handover.model_name
        lines.append(f"Install: create {name} with `tune apply` first. Undo: ollama rm {name}")
    lines += handover.server_needs
    options = configs.request_options(handover.trial.config) | handover.parameters
    arguments = {
        "model": tag or handover.model_name,
        "options": options | record.client_options,
        **({} if record.think is None else {"think": record.think}),
        **configs.client_fields(handover.trial.config),
    }
    return (
        f"{comments(lines)}import sys\n\nimport ollama\n\nreply = ollama.generate(\n"
        '    prompt=" ".join(sys.argv[1:]) or "Say hello.",\n'
        + "".join(f"    {name}={value!a},\n" for name, value in arguments.items())
        + ")\nprint(reply.response)\n"
    )
