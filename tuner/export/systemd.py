"""A drop-in for the Linux service, or for the snap's."""

from tuner.core.progress import Progress
from tuner.export.handover import EVERY_MODEL, Handover, comments
from tuner.ollama.service_kind import UNITS, Kind, snap_settings, tuned_drop_in
from tuner.system.quoting import systemd_environment


def drop_in(handover: Handover, progress: Progress, kind: Kind = Kind.SYSTEMD) -> str:
    install, undo = commands(handover, kind, "cat tuned.conf")
    how = [
        EVERY_MODEL,
        "Install: save this as tuned.conf, then",
        *(f"  {command}" for command in install),
        f"{about_undo(handover, kind)}:",
        *(f"  {command}" for command in undo),
        "A variable in the service's EnvironmentFile= outranks these; change it there.",
    ]
    lines = ["[Service]"]
    for name, value in handover.plain_variables(progress).items():
        lines.append(systemd_environment(name, value))
    return comments([*handover.header, *how]) + "\n".join(lines) + "\n"


def about_undo(handover: Handover, kind: Kind) -> str:
    has_settings = kind is Kind.SNAP and snap_settings(handover.new_variables)
    first = " `snap set` the values that `snap get` showed, and" if has_settings else ""
    return f"To undo that and any earlier study's variables,{first} run"


def commands(handover: Handover, kind: Kind, source: str) -> tuple[list[str], list[str]]:
    """Those that install what `source` prints, and those that undo it."""
    unit, new = UNITS[kind], handover.new_variables
    file = tuned_drop_in(kind)
    install = [f"sudo mkdir -p {file.parent}", f"{source} | sudo tee {file}"]
    undo = [f"sudo rm {file}"]
    if kind is Kind.SNAP and snap_settings(new):
        install += ["sudo snap get ollama", *snap_settings(new)]
    restart = f"sudo systemctl daemon-reload && sudo systemctl restart {unit}"
    return [*install, restart], [*undo, restart]
