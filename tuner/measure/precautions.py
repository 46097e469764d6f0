"""Small timed requests that show whether a configuration would hold a shared server for long."""

import math
from collections.abc import Callable

from tuner.core.deadline import Deadline
from tuner.core.outcome import Status, TrialFailed
from tuner.core.units import show_seconds
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.measure.token_rates import SLOW_TOKEN_SECONDS, TokenRates, probe_decode, probe_prefill
from tuner.ollama.errors import TimedOut
from tuner.servers.read_back import Loaded
from tuner.servers.remote import RemoteServer

BATCH_SECONDS = 60  # the longest that the server may be held by work that can't be interrupted
PROBE_SECONDS = 120  # behind other people's requests, perhaps
_SLOWER = 5  # a token this many times slower than the baseline's is hopeless
_JITTER_SECONDS = 0.1
_FIRST_THREADS = 2


class TimedPrecautions:
    def __init__(self, threads: int) -> None:
        """`threads` is the most that the server may use, or 0 where that isn't known."""
        self._threads_known = bool(threads)
        self._safe_threads = threads
        self._safe_token_seconds = math.inf
        self._own_token_seconds = math.inf

    def before_load(
        self, server: RemoteServer, config: Config, load: Callable[[Config], Loaded]
    ) -> None:
        """Under far too many threads even one token takes minutes, so their number only doubles."""
        threads = int(config.get("num_thread") or 0)
        if threads == (server.own_config(["num_thread"])["num_thread"] or 0):
            return
        while not self._is_safe(threads):
            if self._threads_known or server.workload.embeds:
                reason = f"not sent, as the server has no room for {threads} threads"
                raise TrialFailed(Status.TOO_SLOW, reason)
            step = min(2 * self._safe_threads, threads) or _FIRST_THREADS
            allowed = 2 * self._safe_token_seconds
            rates = _probe_decode(server, load(config | {"num_thread": step}), allowed)
            if rates.token_seconds > allowed + _JITTER_SECONDS:
                self._threads_known = True
            else:
                self._safe_threads = step
                self._safe_token_seconds = rates.token_seconds

    def after_load(self, server: RemoteServer, loaded: Loaded) -> None:
        if server.workload.embeds:
            return  # it writes no tokens to judge it by, and each input is short
        allowed = _SLOWER * self._own_token_seconds
        rates = _probe_decode(server, loaded, allowed)
        changes = configs.changes(loaded.config, server.own_config(list(loaded.config)))
        if changes.keys() <= {"num_ctx"}:
            self._own_token_seconds = min(self._own_token_seconds, rates.token_seconds)
        elif rates.token_seconds > allowed + _JITTER_SECONDS:
            reason = f"a token took {show_seconds(rates.token_seconds)}, so the prompt wasn't sent"
            raise TrialFailed(Status.TOO_SLOW, reason)
        _require_short_batches(server, loaded, rates)

    def _is_safe(self, threads: int) -> bool:
        if threads <= self._safe_threads:
            return True
        return not self._threads_known and threads <= _FIRST_THREADS


def _probe_decode(server: RemoteServer, loaded: Loaded, expected: float) -> TokenRates:
    """A few tokens are easily disturbed, so a pace beyond the expected gets a second look."""
    client = server.client
    call = server.request(loaded, "")
    for _ in range(2):
        rates = client.retrying(lambda: probe_decode(client, call, PROBE_SECONDS))
        if rates is None:
            raise TimedOut(f"no token came within {PROBE_SECONDS} s")
        if not expected + _JITTER_SECONDS < rates.token_seconds < SLOW_TOKEN_SECONDS:
            break
    assert rates
    return rates


def _require_short_batches(server: RemoteServer, loaded: Loaded, rates: TokenRates) -> None:
    client = server.client
    text = server.workload.longest.text
    text = "".join(layer.text() for layer in loaded.model.of_kind("system")) + text
    call = server.request(loaded, "") | {"truncate": True}
    # Left to itself, Ollama takes 512 at a time, and more only on a large GPU.
    batch = int(loaded.effective.get("num_batch") or loaded.config.get("num_batch") or 512)
    budget = Deadline(BATCH_SECONDS)
    felt = client.retrying(
        lambda: probe_prefill(client, call, rates, text, batch, BATCH_SECONDS, budget)
    )
    seconds = min(felt.tokens_in(text), batch) * felt.prompt_token_seconds
    if seconds > BATCH_SECONDS:
        raise TrialFailed(
            Status.TOO_SLOW,
            f"not sent, as one batch of the prompt could hold the server for "
            f"{show_seconds(seconds)}; `tune diagnose` looks for the cause",
        )
