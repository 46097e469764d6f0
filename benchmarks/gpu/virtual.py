"""The product on a simulated machine, under a clock that only the stand-in moves."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from tests import standin
from tests.standin.library import Refused
from tests.standin.machines import MACHINES
from tests.standin.ollama import NOISE, Ollama
from tuner.hardware.machine import Machine
from tuner.ollama import client
from tuner.ollama.errors import TimedOut, error_for
from tuner.ollama.installation import Installation
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess

RESTART_SECONDS = 1.5


@dataclass(frozen=True)
class Scenario:
    machine: str
    version: str
    model: str
    quantizations: tuple[str, ...]  # the user's own comes first
    prompt_tokens: int
    answer_tokens: int
    parameters: dict[str, int] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def prompt(self) -> str:
        lines = (
            f"total = total + scale(values, {n % 10})\n" for n in range(self.prompt_tokens // 14)
        )
        return "Explain the following code:\n" + "".join(lines)


@dataclass
class World:
    scenario: Scenario
    folder: Path
    seed: int
    now: float = 0.0
    noise: float = NOISE
    starts: int = 0


class VirtualProcess(ServerProcess):
    world: World

    def start(self, settings):
        if self.runs_with(settings):
            return
        world, self._settings, self._text, self._devices = self.world, dict(settings), [], None
        world.now, world.starts = world.now + RESTART_SECONDS, world.starts + 1
        self.version, variables = world.scenario.version, {"OLLAMA_MODELS": str(self.store)}
        self.ollama = Ollama(
            world.scenario.machine,
            self.version,
            settings | variables,
            self._text.append,
            seed=f"{world.seed} {world.starts}",
        )
        self.client, self._running = VirtualClient(self.ollama, world), True

    def runs_with(self, settings):
        return getattr(self, "_running", False) and self._settings == settings

    def stop(self):
        self._running = False

    def log_position(self):
        return len(self._text)

    def log(self, since=0):
        return "".join(self._text[since:])

    _log_start = log


class VirtualClient(client.Client):
    def __init__(self, ollama: Ollama, world: World) -> None:
        self._standin, self._world = ollama, world

    def generate(self, body, seconds):
        arrivals, chunks = zip(*self._chunks(body, seconds), strict=True)
        timing = client._timing(chunks[-1], list(arrivals))
        return client.Reply(timing, [chunk["response"] for chunk in chunks], chunks[-1])

    def _json(self, method, path, body=None, seconds=client.SHORT_SECONDS):
        if path != "/api/generate":
            return self._standin.answer(path, body)
        chunks = [chunk for _, chunk in self._chunks(body, seconds)]
        return chunks[0] | chunks[-1]

    def _chunks(self, body, seconds):
        world, started = self._world, self._world.now
        self._standin.noise = world.noise
        try:
            for step in self._standin.generate(body):
                if isinstance(step, dict):
                    yield world.now - started, step
                    continue
                world.now = min(world.now + step, started + seconds)
                if world.now == started + seconds:
                    raise TimedOut(f"no answer within {seconds:.1f} s")
        except Refused as refusal:
            raise error_for(refusal.args[1]) from None


@contextmanager
def simulated(scenario: Scenario, seed: int = 0) -> Iterator[World]:
    """Within the block, every private server is the stand-in. No socket is opened."""
    played = MACHINES[scenario.machine]
    host = Machine(
        "Simulated", "a processor", played.cores, played.cores, played.memory_gib, [], None
    )
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        world = World(scenario, folder, seed)
        store = folder / "store"
        standin.stock(store, scenario.model, *scenario.quantizations, **scenario.parameters)
        launcher = LocalLauncher(folder / "ollama")
        installation = Installation(launcher, store, scenario.settings, "the scenario")
        clock = SimpleNamespace(perf_counter=lambda: world.now, monotonic=time.monotonic)
        for target, value in {
            "tuner.commands.steps.server_setup.ServerProcess": type(
                "Bound", (VirtualProcess,), {"world": world}
            ),
            "tuner.commands.steps.server_setup.find_installation": lambda *_: installation,
            "tuner.commands.steps.server_setup.this_machine": lambda gpus: replace(host, gpus=gpus),
            "tuner.commands.steps.server_setup._contention": lambda *_: nullcontext(),
            "tuner.hardware.gpu._cards": list,
            "tuner.hardware.cpu.busy_seconds": lambda: (0, 1),
            "tuner.servers.private.time": clock,
            "tuner.servers.loader.time": clock,
            "tuner.commands.steps.open_study.time": SimpleNamespace(monotonic=lambda: world.now),
        }.items():
            stack.enter_context(patch(target, value))
        stack.enter_context(patch.dict(os.environ, TUNER_CACHE=str(folder / "cache")))
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield world
