"""A drop-in for the Linux service."""

from tuner.core.progress import Progress
from tuner.export.handover import EVERY_MODEL, Handover, comments
from tuner.system.quoting import systemd_environment

# Drop-ins apply in the order of their names, so this one outranks `systemctl edit`'s override.conf.
_PLACE = "/etc/systemd/system/ollama.service.d/tuned.conf"
_RESTART = "  sudo systemctl daemon-reload && sudo systemctl restart ollama"
_HOW = (
    EVERY_MODEL,
    "Install: save this as tuned.conf, then",
    f"  sudo install -D -m 644 tuned.conf {_PLACE}",
    _RESTART,
    "Undo:",
    f"  sudo rm {_PLACE}",
    _RESTART,
    "A variable in the service's EnvironmentFile= outranks these; change it there.",
)


def drop_in(handover: Handover, progress: Progress) -> str:
    lines = ["[Service]"]
    for name, value in handover.plain_variables(progress).items():
        lines.append(systemd_environment(name, value))
    return comments([*handover.header, *_HOW]) + "\n".join(lines) + "\n"
