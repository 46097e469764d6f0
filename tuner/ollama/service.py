"""The user's server on this machine: how it is installed, its variables, its processes, its log.

Everything here only reads, and whatever is denied is left out.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from tuner.core.errors import BadInput
from tuner.ollama.address import server_url
from tuner.ollama.log.history import History, read_history
from tuner.ollama.service_kind import UNITS, Kind
from tuner.system.processes import UNREADABLE, output_of

SERVICE_HOME = Path("/usr/share/ollama")
LOG_LINES, LOG_BYTES = 50_000, 16_000_000
_LOG_START_BYTES = 200_000  # a server's settings and devices come first


@dataclass(frozen=True)
class Service:
    kind: Kind
    what: str
    variables: Mapping[str, str] = field(repr=False)
    program: str = ""
    home: Path = SERVICE_HOME
    pid: int | None = None  # None where it isn't running, or runs in a virtual machine
    name: str = ""  # of the container
    declared: Mapping[str, str] = field(default_factory=dict, repr=False)  # in the unit, by now
    cpu_limit: float | None = None  # the container's
    doubt: str = ""  # what can't be seen, where the variables are only those of its unit

    def processes(self) -> list[psutil.Process]:
        """The server, then its runners."""
        with suppress(psutil.Error):
            if self.pid:
                server = psutil.Process(self.pid)
                return [server, *server.children(recursive=True)]
        return []

    def log(self) -> str:
        if self.kind is Kind.DOCKER and self.name:
            return output_of("docker", "logs", "--tail", str(LOG_LINES), self.name, errors=True)
        for path in self._log_files():
            with suppress(OSError):
                return log_ends(path).decode(errors="replace")
        if self.kind in UNITS:
            plain = ("--no-pager", "--quiet", "--output", "cat", "--lines", str(LOG_LINES))
            return output_of("journalctl", "--unit", UNITS[self.kind], *plain)
        return ""

    def history(self) -> History:
        return read_history(self.log())

    def _log_files(self) -> list[Path]:
        if self.kind is Kind.MAC_APP:
            return [self.home / ".ollama" / "logs" / "server.log"]
        if self.kind is Kind.WINDOWS:
            return [Path(self.variables.get("LOCALAPPDATA", "")) / "Ollama" / "server.log"]
        with suppress(psutil.Error, IndexError):
            return [Path(file.path) for file in self.processes()[0].open_files() if file.fd == 2]
        return []


def log_ends(path: Path, since: int = 0) -> bytes:
    """A whole log, or the start and the end of a huge one."""
    with path.open("rb") as file:
        if since:
            file.seek(since)
        start = file.read(_LOG_START_BYTES)
        size = os.fstat(file.fileno()).st_size
        if size > since + _LOG_START_BYTES + LOG_BYTES:
            file.seek((size - LOG_BYTES) // 2 * 2)  # even, for UTF-16
        return start + file.read(LOG_BYTES)


def running_service(port: int | None, *, containers: bool = True) -> Service | None:
    """What serves a loopback port. None for a tunnel, a proxy or another account's process."""
    process, unit = _process(port), systemd_unit()
    if unit and unit.pid and (unit.pid == process.pid if process else _port(unit) == port):
        # The process knows what it was started with; the unit may have been edited since.
        return replace(unit, variables=process.variables, doubt="") if process else unit
    return process or (_container(port) if containers else None)


def has_snap() -> bool:
    """Its server runs as root, with variables that no other account can see."""
    return "path=" in output_of("systemctl", "show", UNITS[Kind.SNAP], "-p", "ExecStart")


def systemd_unit() -> Service | None:
    wanted = "Environment,EnvironmentFiles,ExecStart,User,MainPID,FragmentPath,DropInPaths"
    shown = output_of("systemctl", "show", UNITS[Kind.SYSTEMD], "-p", wanted)
    lines = [line.partition("=")[::2] for line in shown.splitlines()]
    unit = dict(lines)
    if "path=" not in unit.get("ExecStart", ""):
        return None
    assignments = shlex.split(unit.get("Environment", ""))
    files = [Path(v.partition(" (ignore_errors")[0]) for n, v in lines if n == "EnvironmentFiles"]
    doubt = ""
    for file in files:
        try:
            assignments += shlex.split(file.read_text(), comments=True)
        except FileNotFoundError:
            pass
        except (OSError, ValueError):
            doubt = f"the variables in {file}"
    variables = dict(assignment.partition("=")[::2] for assignment in assignments)
    home = SERVICE_HOME
    with suppress(RuntimeError):
        home = Path(variables.get("HOME") or f"~{unit.get('User') or 'root'}").expanduser()
    program = unit["ExecStart"].partition("path=")[2].partition(" ;")[0]
    pid = int(unit.get("MainPID") or 0) or None
    files += map(Path, f"{unit.get('FragmentPath', '')} {unit.get('DropInPaths', '')}".split())
    if pid and any(_is_newer(file, pid) for file in files):
        doubt = "that its settings are in use, as they changed after its last restart"
    what = "the systemd service"
    return Service(
        Kind.SYSTEMD, what, variables, program, home, pid, declared=variables, doubt=doubt
    )


def _is_newer(file: Path, pid: int) -> bool:
    with suppress(psutil.Error, OSError):
        return file.stat().st_mtime > psutil.Process(pid).create_time() + 1  # that is in seconds
    return False


def _port(service: Service) -> int | None:
    try:
        return server_url(service.variables.get("OLLAMA_HOST", "")).port
    except BadInput:
        return -1


def _process(port: int | None) -> Service | None:
    for process in psutil.process_iter():
        with suppress(*UNREADABLE):
            if not process.name().lower().startswith("ollama"):
                continue
            if process.cmdline()[-1:] not in (["serve"], ["start"]) or _in_container(process):
                continue
            variables, program = process.environ(), process.exe()
            if not variables:
                continue  # macOS hides those of some programs
            program = program if "ollama" in Path(program).name.lower() else ""  # a script's shell
            home = Path(variables.get("HOME") or Path.home())
            kind = kind_of(process.pid, program, _parent_program(process), variables)
            service = Service(kind, "your running server", variables, program, home, process.pid)
            if _port(service) == port:
                return service
    return None


def _parent_program(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        if parent := process.parent():
            return parent.exe()
    return ""


def kind_of(pid: int, program: str, parent: str, variables: Mapping[str, str]) -> Kind:
    if parent.lower().endswith("ollama app.exe"):
        return Kind.WINDOWS
    if "Ollama.app/Contents/MacOS/" in parent:
        return Kind.MAC_APP
    if program.startswith("/snap/") and "TERM" not in variables:
        return Kind.SNAP
    is_unattended_brew = "/Cellar/" in program and "TERM" not in variables
    if is_unattended_brew or "brew." in variables.get("XPC_SERVICE_NAME", ""):
        return Kind.HOMEBREW
    return Kind.DOCKER if pid == 1 else Kind.SHELL  # the tuner runs inside the container


def _in_container(process: psutil.Process) -> bool:
    return sys.platform == "linux" and not Path(f"/proc/{process.pid}/root").samefile("/")


def _container(port: int | None) -> Service | None:
    # `docker ps --filter publish=` misses a port that is mapped to another number.
    listed = output_of("docker", "ps", "--format", "{{.ID}} {{.Ports}}")
    match = re.search(rf"^(\w+) .*:{port}->", listed, re.MULTILINE)
    with suppress(ValueError, LookupError, TypeError):
        (shown,) = json.loads(output_of("docker", "inspect", match[1]) if match else "")
        if "ollama" not in f"{shown['Config']['Image']} {shown['Path']}":
            return None  # a proxy, whose server could be anywhere
        limits, name = shown["HostConfig"], shown["Name"].lstrip("/")
        quota = max(limits.get("CpuQuota") or 0, 0) / (limits.get("CpuPeriod") or 100_000)
        return Service(
            Kind.DOCKER,
            f"the container {name}",
            dict(line.partition("=")[::2] for line in shown["Config"]["Env"] or []),
            pid=shown["State"]["Pid"] if sys.platform == "linux" else None,
            name=name,
            cpu_limit=(limits.get("NanoCpus") or 0) / 1e9 or quota or None,
        )
    return None
