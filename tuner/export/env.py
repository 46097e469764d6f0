"""Plain `NAME=value` lines. They hold no comments, so that any program can read them."""

from tuner.core.progress import Progress
from tuner.export.handover import EVERY_MODEL, Handover
from tuner.system.quoting import posix_word

HOW = (
    "Install: save this as ollama.env, and start your server with it:\n"
    "  (set -a; . ./ollama.env; ollama serve)    or    docker run --env-file ollama.env ...\n"
    f"Undo: start the server without it. {EVERY_MODEL}"
)


def env_file(handover: Handover, progress: Progress) -> str:
    lines = []
    for name, value in handover.plain_variables(progress).items():
        text = posix_word(value) if value else ""
        if text != value:
            progress.warn(
                f"The value of {name} is quoted for a shell. `docker run --env-file` would keep "
                "the quotes: use `tune export --format compose` there."
            )
        lines.append(f"{name}={text}\n")
    return "".join(lines)
