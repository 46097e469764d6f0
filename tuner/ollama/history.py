"""What a user's server has been through since it started, from its log.

Lines are searched, not matched, so the prefixes of journalctl and Compose do no harm.
"""

import re
from dataclasses import dataclass, field
from datetime import datetime

from tuner.core.config import Config
from tuner.ollama.devices import SIZE, Device, bytes_in, devices_found, fields_of
from tuner.ollama.logs import read_load
from tuner.ollama.service import Kind

_START = re.compile(r'server config"? env="map\[(.*)\]"')
_LAUNCH = re.compile(r'msg="starting (?:runner|llama[ -]server)" cmd=".* (?:--model|-m) (.*)')
_REQUEST = re.compile(
    r"\[GIN\] (\d{4}/\d\d/\d\d - \d\d:\d\d:\d\d) \| *(\d+) *\| *(\S+) *\|.*POST +"
    r'"/(?:api/(?:generate|chat)|v1/(?:chat/)?completions|v1/messages|v1/responses)"'
)
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3}
_PARTS = {"model weights": "model", "kv cache": "KV", "compute graph": "compute"}
_KINDS = (
    (Kind.WINDOWS, r"OLLAMA_MODELS:[A-Z]:\\"),
    (Kind.HOMEBREW, r'cmd="\S*/Cellar/'),
    (Kind.MAC_APP, r"OLLAMA_MODELS:/Users/|/Ollama\.app/"),
    (Kind.SYSTEMD, r" ollama\[\d+\]: |OLLAMA_MODELS:/usr/share/ollama/"),
    (Kind.DOCKER, r"OLLAMA_HOST:http://0\.0\.0\.0:11434 .*OLLAMA_MODELS:/root/\.ollama/"),
)


@dataclass(frozen=True)
class Served:
    """A request for text."""

    ended: float
    seconds: float
    status: int


@dataclass(frozen=True)
class PastLoad:
    weights: str  # the blob's digest, or the path
    settings: Config
    seconds: float | None
    layers: tuple[int, int] | None  # on the GPU, and in all
    memory: dict[tuple[str, str], int]  # by part (model, KV, compute) and device
    gpus_used: int
    free_bytes: dict[str, int]  # by GPU, just before
    requests: list[Served]
    lead: str = field(repr=False)  # the lines between the load before and this one
    text: str = field(repr=False)  # the lines from here to the next load

    def size(self, part: str = "", *, on_gpu: bool = False) -> int:
        return sum(
            size
            for (kind, device), size in self.memory.items()
            if part in ("", kind) and (not on_gpu or _is_gpu(device))
        )


@dataclass(frozen=True)
class History:
    version: str = ""
    variables: dict[str, str] = field(default_factory=dict)  # as the server understood them
    gpus: list[Device] | None = None  # None where the log's start is missing
    loads: list[PastLoad] = field(default_factory=list)
    requests: list[Served] = field(default_factory=list)
    kind: Kind = Kind.UNKNOWN
    text: str = field(default="", repr=False)


def read_history(log: str) -> History:
    """Of the server's latest run."""
    log = re.sub(r"\x1b\[[\d;]*m|\r", "", log)
    log = re.sub(r"(?m)^.*\blevel=(DEBUG|TRACE) .*\n?", "", log)  # these may hold prompts
    starts = list(_START.finditer(log))
    variables = {}
    if starts:
        variables = dict(re.findall(r"(\w+):(.*?)(?= [A-Za-z_]+:(?!//)|$)", starts[-1][1]))
        log = log[log.rfind("\n", 0, starts[-1].start()) + 1 :]
    launches = list(_LAUNCH.finditer(log))
    edges = [0, *(launch.start() for launch in launches), len(log)]
    loads = [
        _load(
            launch[1],
            log[edges[index] : edges[index + 1]],
            log[edges[index + 1] : edges[index + 2]],
        )
        for index, launch in enumerate(launches)
    ]
    if not loads and re.search(r"offloaded \d+/\d+ layers|Operation:commit", log):
        loads = [_load("", log, log)]  # an excerpt, pasted without the line that starts a load
    return History(
        version="".join(re.findall(r"Listening on \S+ \(version ([\w.+-]+)\)", log)[-1:]),
        variables=variables,
        gpus=devices_found(log) if 'msg="inference compute"' in log else None,
        loads=loads,
        requests=_requests(log),
        kind=next((kind for kind, mark in _KINDS if re.search(mark, log)), Kind.UNKNOWN),
        text=log,
    )


def duration(text: str) -> float:
    """The seconds in one of Go's durations."""
    parts = re.findall(r"(\d+(?:\.\d+)?)(ms|h|m|s)", text)
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _load(command: str, lead: str, text: str) -> PastLoad:
    digest = re.search(r"sha256[-:](\w+)", command)
    settings, memory = read_load(text).settings, _memory(text)
    # Before 0.11.5 the plan is printed ahead of the launch.
    plan = fields_of("".join(re.findall(r"layers\.requested=.*", lead)[-1:]))
    layers = None
    if counts := re.findall(r"offloaded (\d+)/(\d+) layers to GPU", text):
        layers = int(counts[-1][0]), int(counts[-1][1])
    elif total := plan.get("layers.model") or "".join(
        re.findall(r'"model layers"=(\d+)', text)[-1:]
    ):
        placed = settings.get("num_gpu", plan.get("layers.offload", ""))
        layers = (
            (int(str(placed)), int(total))
            if f"{placed}{total}".isdecimal() and placed != ""
            else None
        )
    seconds = re.findall(r"(?:runner|llama-server) started in (\d+\.?\d*) seconds", text)
    free = [fields_of(line) for line in re.findall(r'msg="gpu memory"(.*)', text)]
    holders = {device for (part, device), size in memory.items() if part == "model" and size}
    return PastLoad(
        weights=f"sha256:{digest[1]}" if digest else command.partition(" -")[0],
        settings=settings,
        seconds=float(seconds[0]) if seconds else None,
        layers=layers,
        memory=memory,
        gpus_used=len({device.removesuffix("_Mapped") for device in holders if _is_gpu(device)}),
        free_bytes={line.get("id", ""): bytes_in(line.get("free", "")) for line in free},
        requests=_requests(text),
        lead=lead,
        text=text,
    )


def _memory(text: str) -> dict[tuple[str, str], int]:
    """llama.cpp reports what it allocated. Ollama's own lines are all that its engine gives."""
    buffers = re.findall(rf"(\w+) +(model|KV|compute) buffer size = +({SIZE})", text)
    planned = re.findall(rf'msg="({"|".join(_PARTS)})" device=(\w+) size="({SIZE})', text)
    return {(part, device): bytes_in(size) for device, part, size, *_ in buffers} or {
        (_PARTS[part], device): bytes_in(size) for part, device, size, *_ in planned
    }


def _requests(text: str) -> list[Served]:
    found = []
    for ended, status, took in _REQUEST.findall(text):
        try:
            at = datetime.strptime(f"{ended} Z", "%Y/%m/%d - %H:%M:%S %z").timestamp()
        except ValueError:
            continue
        found.append(Served(at, duration(took), int(status)))
    return found


def _is_gpu(device: str) -> bool:
    return not re.match(r"CPU|AMX|BLAS", device) and not device.endswith("_Host")
