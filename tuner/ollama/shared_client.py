"""A client that shares its server with other people, and notices when they use it."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.ollama.address import Address
from tuner.ollama.client import LOAD_SECONDS, Reply
from tuner.ollama.errors import Busy, TimedOut
from tuner.ollama.remote_client import Hiccup, RemoteClient, entry_for, is_on_mlx, load_of

_QUEUE_SECONDS, _QUEUE_SHARE = 0.25, 0.1  # both must be passed for a wait to be someone's doing
_START_SECONDS = 1.0  # a loaded runner is assigned sooner, and a new one takes longer
_EXPIRY_SECONDS = 0.5  # the server notes a request's end a moment after the answer


class SharedClient(RemoteClient):
    """Sees and unloads only the models under test, and counts the signs of other people."""

    def __init__(self, address: Address, deadline: Deadline, progress: Progress) -> None:
        super().__init__(address, deadline, progress)
        self.ours: set[str] = set()
        self.disturbances = 0
        self._expiry: object = None  # of our model, after our last timed call
        self._renews = self._told = False

    def everything_loaded(self) -> list[dict[str, Any]]:
        return super().loaded()

    def loaded(self) -> list[dict[str, Any]]:
        return [entry for entry in self.everything_loaded() if entry["name"] in self.ours]

    def ask(self, body: Mapping[str, Any], seconds: float = LOAD_SECONDS) -> dict[str, Any]:
        self._expiry = None
        try:
            return super().ask(body, seconds)
        except Hiccup as hiccup:
            raise self._blame(hiccup) from None

    def stream(
        self, body: Mapping[str, Any], seconds: float
    ) -> Iterator[tuple[float, dict[str, Any]]]:
        self._expiry = None
        return super().stream(body, seconds)

    def generate_once(self, body: Mapping[str, Any], seconds: float) -> Reply:
        try:
            return super().generate_once(body, seconds)
        except Hiccup as hiccup:
            raise Busy(str(hiccup).splitlines()[0]) from None

    def generate(self, body: Mapping[str, Any], seconds: float) -> Reply:
        name, known, before = body["model"], self._expiry, self.everything_loaded()
        once, attempts = super().generate_once, 0

        def attempt() -> Reply:
            nonlocal attempts
            attempts += 1
            if attempts > 1:
                # The prompt may be in the cache by now, and would look several times faster.
                self.unload()
                self.ask({key: body[key] for key in ("model", "runner", "options") if key in body})
            return once(body, seconds)

        try:
            reply = self.retrying(attempt)
        except Hiccup as hiccup:
            raise self._blame(hiccup) from None
        except TimedOut:
            self._look_for_others(name, known, before, None)
            raise
        if attempts == 1:
            self._look_for_others(name, known, before, reply)
        else:
            self.disturbances += 1  # only now, or the retries would excuse a lasting timeout
        _require_whole_prompt(body, entry_for(name, before), reply)
        return reply

    def _blame(self, hiccup: Hiccup) -> Exception:
        """What keeps failing while the server answers otherwise is the configuration's doing."""
        if hiccup.if_lasting is None:
            return hiccup
        self.version()
        return hiccup.if_lasting(str(hiccup).replace("\n", " "))

    def _look_for_others(
        self, name: str, known: object, before: list[dict[str, Any]], reply: Reply | None
    ) -> None:
        """A model's expiry moves on whenever the last request that uses it ends."""
        was, patience = entry_for(name, before), time.monotonic() + _EXPIRY_SECONDS
        while True:
            after = self.everything_loaded()
            now = entry_for(name, after)
            renewed = now.get("expires_at") != was.get("expires_at")
            if renewed or time.monotonic() > patience:
                break
            time.sleep(0.02)
        idle = [_use_of(entry) for entry in before]
        others = [entry for entry in after if entry != now and _use_of(entry) not in idle]
        signs = {
            "another model was used": bool(others),
            "someone else used the model": known not in (None, was.get("expires_at"))
            or (self._renews and reply is not None and not renewed),
            "someone else reloaded the model": bool(was and now) and _reloaded(was, now, reply),
            "a call had to queue": reply is not None and _queued(reply),
        }
        self._renews |= renewed
        self._expiry = now.get("expires_at") if renewed else None
        if sign := next((sign for sign, seen in signs.items() if seen), None):
            self.disturbances += 1
            if not self._told:
                self._told = True
                self._progress.warn(
                    f"Other people's traffic: {sign}. Disturbed samples are retaken, then marked "
                    "noisy. Each trial reloads the model for them too, so a quiet hour is better."
                )


def _use_of(entry: Mapping[str, Any]) -> tuple[object, ...]:
    return load_of(entry), entry.get("expires_at")


def _reloaded(was: Mapping[str, Any], now: Mapping[str, Any], reply: Reply | None) -> bool:
    """MLX takes no load options, so its row is the same after a reload, and only the wait tells."""
    waited = reply.last.get("load_duration", 0) / 1e9 if reply else 0.0
    return load_of(was) != load_of(now) or (is_on_mlx(now) and waited > _START_SECONDS)


def _queued(reply: Reply) -> bool:
    timing, by_server = reply.timing, reply.unaccounted_seconds  # with sampling
    by_client = timing.first_token_seconds - timing.server_prompt_seconds  # with the network
    return min(by_server, by_client) > max(_QUEUE_SECONDS, _QUEUE_SHARE * timing.total_seconds)


def _require_whole_prompt(body: Mapping[str, Any], listed: Mapping[str, Any], reply: Reply) -> None:
    """Before 0.10 a server neither shows its context nor refuses a prompt that is too long."""
    if not listed or listed.get("context_length") or body["options"].get("num_ctx"):
        return
    read = reply.timing.prompt_tokens
    sent = len(reply.last.get("context", [])) - reply.timing.answer_tokens
    if sent > read + 16 + reply.timing.answer_tokens // 10:
        raise BadInput(
            f"Your settings cut the prompt: it has {sent} tokens, and the server read {read}. "
            f"Send a larger num_ctx, and pass it here too: --client-option num_ctx={2 * sent}."
        )
