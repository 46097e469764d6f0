"""The user's own server, when it has a model on the GPUs that are being tuned."""

import time
from collections.abc import Sequence
from contextlib import suppress

from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.core.units import show_bytes
from tuner.hardware import gpu
from tuner.ollama.client import Client
from tuner.ollama.errors import OllamaError
from tuner.ollama.process import ServerProcess

POLL_SECONDS = 1.0
UNLOAD_SECONDS = 60
SMALL_SHARE = 0.05  # of the GPUs' memory; an embedding model often stays loaded for good


class GpuContention:
    def __init__(
        self, client: Client, gpus: Sequence[gpu.Gpu], total_bytes: int, progress: Progress
    ) -> None:
        self._client, self._gpus, self._progress = client, gpus, progress
        self._small = SMALL_SHARE * total_bytes
        self._tolerated: set[str] = set()

    def settle(self, unload: bool) -> bool:
        """Before the search. True if a model was unloaded."""
        held = self._held()
        if not held or self._elsewhere(held):
            return False
        fact = f"Your own Ollama has {_listed(held)} on the GPU"
        if not unload and sum(held.values()) < self._small:
            self._progress.warn(f"{fact}. Tuning goes on beside it; --unload would free it.")
            self._tolerated |= held.keys()
            return False
        if not (unload or self._progress.ask(f"{fact}. Unload it? It loads again when called.")):
            raise TunerError(
                f"{fact}, so settings would be timed in the memory that is left, and gains "
                f"could be false. Run `ollama stop {next(iter(held))}`, or let `tune run --unload` "
                "do that."
            )
        with suppress(OllamaError):
            for entry in self._client.loaded():
                if entry["name"] in held:
                    self._client.ask(self._client.naming(entry) | {"keep_alive": 0}, UNLOAD_SECONDS)
        deadline = time.monotonic() + UNLOAD_SECONDS
        while self._held():
            if time.monotonic() > deadline:
                raise TunerError(f"{fact}, and is still using it. Run this when it is idle.")
            time.sleep(POLL_SECONDS / 10)
        self._progress.note(f"Unloaded {_listed(held)} from your own Ollama.")
        return True

    def has_arrived(self) -> bool:
        return sum(self._held().values()) >= self._small

    def give_way(self, process: ServerProcess) -> None:
        """In mid-study. A model that someone has just asked for is never unloaded."""
        if not self.has_arrived():
            return
        process.stop()
        if not (held := self._held()) or self._elsewhere(held):
            return
        self._progress.warn(
            f"Paused: your own Ollama has put {_listed(held)} on the GPU. Tuning goes on when "
            f"it lets go, or after `ollama stop {next(iter(held))}`."
        )
        self._progress.stage("Waiting for the GPU")
        while self.has_arrived():
            time.sleep(process.deadline.cap(POLL_SECONDS))
        self._progress.note("The GPU is free again.")

    def _held(self) -> dict[str, int]:
        with suppress(OllamaError, KeyError, TypeError, AttributeError):
            sizes = {model["name"]: model.get("size_vram", 0) for model in self._client.loaded()}
            return {
                name: size for name, size in sizes.items() if size and name not in self._tolerated
            }
        return {}

    def _elsewhere(self, held: dict[str, int]) -> bool:
        """Whether NVML shows that it is on other cards. Our own server must hold nothing."""
        running = [gpu.read(card) for card in self._gpus]
        if not running or any(reading.used_bytes is None for reading in running):
            return False
        small = max(self._small, sum(held.values()) / 10)
        elsewhere = sum(reading.used_bytes or 0 for reading in running) < small
        self._tolerated |= held.keys() if elsewhere else set()
        return elsewhere


def _listed(held: dict[str, int]) -> str:
    return ", ".join(f"{name} ({show_bytes(size)})" for name, size in held.items())
