"""The rig on someone's running server: careful with what it sends, and alert to other people."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner.core import config as configs
from tuner.core.config import Config
from tuner.core.deadline import Deadline
from tuner.core.outcome import Status, TrialFailed
from tuner.core.units import show_seconds
from tuner.hardware.gpu import Gpu
from tuner.hardware.watch import Watch
from tuner.measure.loaded import Loaded
from tuner.measure.pace import SLOW_TOKEN_SECONDS, Pace, feel_prompt, pilot
from tuner.measure.rig import Rig
from tuner.ollama.model import Model
from tuner.ollama.shared import SharedServer
from tuner.ollama.variants import Variants
from tuner.workload.workload import Workload

BATCH_SECONDS = 60  # the longest that the server may be held by work that can't be interrupted
PILOT_SECONDS = 120  # behind other people's requests, perhaps
_SLOWER, _JITTER_SECONDS = 5, 0.1  # a token this much slower than the baseline's is hopeless
_FIRST_THREADS = 2


class _TrafficWatch(Watch):
    def __init__(self, server: SharedServer, gpus: Sequence[Gpu]) -> None:
        processes = server.processes()
        super().__init__(processes, gpus)
        self._client, self._local = server.client, bool(processes)
        self._disturbances = server.client.disturbances

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self.shared = self._client.disturbances > self._disturbances
        if not self._local:
            self.other_cpu_load = 0.0  # this machine's load is nothing to a server elsewhere


class HostRig(Rig):
    server: SharedServer
    fills_contexts = False

    def __init__(
        self,
        server: SharedServer,
        settings: dict[str, str],
        variants: Variants,
        workload: Workload,
        threads: int,
    ) -> None:
        """`threads` is the most that the server may use, or 0 where that isn't known."""
        super().__init__(server, settings, variants, workload)
        self._threads_known, self._safe_threads = bool(threads), threads
        self._own_token_seconds = self._safe_token_seconds = math.inf

    def watch(self, gpus: Sequence[Gpu]) -> Watch:
        return _TrafficWatch(self.server, gpus)

    def offer(self, model: Model) -> str:
        self.server.client.ours.add(model.label)
        return model.label

    def _naming(self, name: str, config: Config) -> dict[str, Any]:
        return {"model": name} | ({"runner": config["runner"]} if config.get("runner") else {})

    def _load(self, config: Config, warm_up_seconds: float = math.inf) -> Loaded:
        """Here a load is never cut short. Hopeless settings are kept from the server instead."""
        threads = int(config.get("num_thread") or 0)
        if threads != (self.own_config(["num_thread"])["num_thread"] or 0):
            self._approach(config, threads)
        loaded = super()._load(config)
        self._require_runner(loaded)
        pace = self._pilot(loaded, _SLOWER * self._own_token_seconds)
        if configs.changes(config, self.own_config(list(config))).keys() <= {"num_ctx"}:
            self._own_token_seconds = min(self._own_token_seconds, pace.token_seconds)
        elif pace.token_seconds > _SLOWER * self._own_token_seconds + _JITTER_SECONDS:
            reason = f"a token took {show_seconds(pace.token_seconds)}, so the prompt wasn't sent"
            raise TrialFailed(Status.TOO_SLOW, reason)
        self._require_short_batches(loaded, pace)
        if self.server.processes():
            return loaded
        return replace(loaded, memory=replace(loaded.memory, resident_bytes=None))

    def _require_runner(self, loaded: Loaded) -> None:
        """By the digest, as /api/ps has one word for both of the runners of GGUF files."""
        ran = next(iter(self.server.client.loaded()), {}).get("digest")
        if (asked := loaded.config.get("runner")) and ran != loaded.model.digest:
            raise TrialFailed(Status.IGNORED, f"asked for runner {asked}, but Ollama ran another")

    def _approach(self, config: Config, threads: int) -> None:
        """Under far too many threads even one token takes minutes, so their number only doubles."""
        while threads > max(self._safe_threads, _FIRST_THREADS * (not self._threads_known)):
            if self._threads_known:
                reason = f"not sent, as the server has no room for {threads} threads"
                raise TrialFailed(Status.TOO_SLOW, reason)
            step = min(2 * self._safe_threads, threads) or _FIRST_THREADS
            allowed = 2 * self._safe_token_seconds
            pace = self._pilot(super()._load(config | {"num_thread": step}), allowed)
            if pace.token_seconds > allowed + _JITTER_SECONDS:
                self._threads_known = True
            else:
                self._safe_threads, self._safe_token_seconds = step, pace.token_seconds

    def _pilot(self, loaded: Loaded, expected: float) -> Pace:
        """A few tokens are easily disturbed, so a pace beyond the expected gets a second look."""
        client, call = self.server.client, self.request(loaded, "")
        for _ in range(2):
            pace = client.retrying(lambda: pilot(client, call, PILOT_SECONDS))
            if pace is None:
                raise TrialFailed(Status.TIMED_OUT, f"no token came within {PILOT_SECONDS} s")
            if not expected + _JITTER_SECONDS < pace.token_seconds < SLOW_TOKEN_SECONDS:
                break
        assert pace
        return pace

    def _require_short_batches(self, loaded: Loaded, pace: Pace) -> None:
        client = self.server.client
        text = self.workload.longest.text
        text = "".join(layer.text() for layer in loaded.model.of_kind("system")) + text
        call = self.request(loaded, "") | {"truncate": True}
        # Left to itself, Ollama takes 512 at a time, and more only on a large GPU.
        batch = int(loaded.effective.get("num_batch") or loaded.config.get("num_batch") or 512)
        budget = Deadline(BATCH_SECONDS)
        felt = client.retrying(
            lambda: feel_prompt(client, call, pace, text, batch, BATCH_SECONDS, budget)
        )
        seconds = min(felt.tokens_in(text), batch) * felt.prompt_token_seconds
        if seconds > BATCH_SECONDS:
            raise TrialFailed(
                Status.TOO_SLOW,
                f"not sent, as one batch of the prompt could hold the server for "
                f"{show_seconds(seconds)}; `tune diagnose` looks for the cause",
            )
