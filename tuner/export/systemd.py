"""A drop-in for the Linux service, or for the snap's."""

from tuner.core.progress import Progress
from tuner.export.handover import EVERY_MODEL, Handover, comments
from tuner.ollama.service_kind import UNITS, Kind, snap_settings
from tuner.system.quoting import systemd_environment


def drop_in(handover: Handover, progress: Progress, kind: Kind = Kind.SYSTEMD) -> str:
    install, undo = commands(handover, kind, "cat tuned.conf")
    how = [
        EVERY_MODEL,
        "Install: save this as tuned.conf, then",
        *(f"  {command}" for command in install),
        "Undo:",
        *(f"  {command}" for command in undo),
        "A variable in the service's EnvironmentFile= outranks these; change it there.",
    ]
    lines = ["[Service]"]
    for name, value in handover.plain_variables(progress).items():
        lines.append(systemd_environment(name, value))
    return comments([*handover.header, *how]) + "\n".join(lines) + "\n"


def commands(handover: Handover, kind: Kind, source: str) -> tuple[list[str], list[str]]:
    """Those that install what `source` prints, and those that undo it."""
    unit, new = UNITS[kind], handover.new_variables
    folder = f"/etc/systemd/system/{unit}.service.d"
    # Drop-ins apply in the order of their names, so it outranks `systemctl edit`'s override.conf.
    file = f"{folder}/tuned.conf"
    install = [f"sudo mkdir -p {folder}", f"{source} | sudo tee {file}"]
    undo = [f"sudo rm {file}"]
    if kind is Kind.SNAP:
        install += snap_settings(new)
        undo += snap_settings(handover.replaced_variables)
    restart = f"sudo systemctl daemon-reload && sudo systemctl restart {unit}"
    return [*install, restart], [*undo, restart]
