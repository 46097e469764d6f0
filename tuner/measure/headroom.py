"""Whether a configuration leaves memory to spare on the GPUs, even with its context full."""

from collections.abc import Sequence
from dataclasses import replace

from tuner.core.outcome import Fill, GpuShare, Memory, Status, TrialFailed
from tuner.core.profile import WorkloadProfile
from tuner.core.sizing import SPARE_BYTES
from tuner.core.units import show_bytes
from tuner.core.values import Config
from tuner.hardware.gpu import Gpu
from tuner.knobs import config as configs
from tuner.knobs.context import USUAL_BATCH
from tuner.ollama.errors import OllamaError
from tuner.servers.protocol import Server
from tuner.servers.read_back import Loaded
from tuner.servers.read_back_gpus import unlogged_bytes, with_spare

_FILLER = " the"
_ANSWER_TOKENS = 4
# Filling a default context of 256k can take an hour, so it is done only where memory is tight.
_LONG_CALLS = 4


class Headroom:
    def __init__(
        self, server: Server, profile: WorkloadProfile, baseline: Config, gpus: Sequence[Gpu]
    ) -> None:
        self._server, self._profile, self._baseline, self._gpus = server, profile, baseline, gpus
        self._wanted = SPARE_BYTES
        self._fills: dict[str, Fill] = {}

    def memory(self, loaded: Loaded) -> Memory:
        to_come = unlogged_bytes(loaded.model.header, loaded.effective)
        return replace(loaded.memory, shares=with_spare(loaded.memory.shares, self._gpus, to_come))

    def require(self, config: Config, shares: Sequence[GpuShare]) -> None:
        """Ollama's usual margin is enough, and is kept at every load."""
        if not shares or not configs.runs_tight(config):
            return
        fullest = min(shares, key=lambda share: share.spare_bytes)
        if config == self._baseline:
            # A user who runs tighter than that already is held to no more.
            self._wanted = min(SPARE_BYTES, fullest.spare_bytes)
        elif fullest.spare_bytes < self._wanted:
            raise TrialFailed(
                Status.NO_HEADROOM,
                f"a full context leaves {show_bytes(max(fullest.spare_bytes, 0))} on the "
                f"{fullest.name}, and a fixed placement or a narrow margin must leave "
                f"{show_bytes(SPARE_BYTES)}",
            )

    def fill(self, loaded: Loaded) -> Fill | None:
        """Once a configuration. A load proves little: runners take more as a prompt grows."""
        config, context = loaded.config, loaded.context
        if not loaded.memory.gpu_bytes or not context or config == self._baseline:
            return None
        if not self._server.traits.can_fill_context or self._profile.embeds:
            return None
        if configs.key(config) not in self._fills:
            if self._has_ollamas_margin(loaded):
                batch = int(loaded.effective.get("num_batch") or USUAL_BATCH)
                context = min(context, max(_LONG_CALLS * self._profile.context_needed, 2 * batch))
            short, longer = self._read(loaded, 8), self._read(loaded, 24)
            each = max(longer - short, 1) / 16
            room = context - short - 2 * _ANSWER_TOKENS
            tokens = self._read(loaded, 8 + max(int(room / each), 0))
            shares = with_spare(loaded.memory.shares, self._gpus, 0)
            self.require(config, shares)
            spare = min((share.spare_bytes for share in shares), default=None)
            self._fills[configs.key(config)] = Fill(tokens, spare)
        return self._fills[configs.key(config)]

    def _has_ollamas_margin(self, loaded: Loaded) -> bool:
        """With that much to spare it is as safe as the user's own settings are."""
        spare = [share.spare_bytes for share in self.memory(loaded).shares]
        return not configs.runs_tight(loaded.config) and min(spare, default=0) >= SPARE_BYTES

    def _read(self, loaded: Loaded, words: int) -> int:
        """The tokens in a prompt of that many words."""
        body = self._server.request(loaded, "Say" + _FILLER * words, num_predict=_ANSWER_TOKENS)
        # Attention grows with the square of the length.
        seconds = (
            60
            + 10 * self._profile.call_seconds * (1 + words / max(self._profile.prompt_tokens)) ** 2
        )
        try:
            answer = self._server.client.ask(body, min(seconds, 86400))
        except OllamaError as error:
            raise type(error)(f"with its context full, {error}") from error
        return int(answer.get("prompt_eval_count", 0))
