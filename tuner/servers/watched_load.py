"""Ends a load that its log shows to be hopeless.

Reading the weights may rightly take an hour, so a load has no deadline. The warm-up that ends it
is only a token or two, and takes minutes under hopeless settings. And up to 0.24, Ollama waits for
ever for a runner that died before it could listen.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tuner.ollama.errors import OllamaError, TimedOut, error_for
from tuner.ollama.log.events import RunnerGone, WarmingUp
from tuner.servers.endpoint import Endpoint

POLL_SECONDS = 0.25
SLOW_POLL_SECONDS = 3.0  # where the warm-up has no deadline
GONE_LINES = 50  # a release that gives up by itself says it once or twice


class SlowWarmUp(TimedOut):
    pass


@contextmanager
def watched_load(endpoint: Endpoint, log_position: int, warm_up_seconds: float) -> Iterator[None]:
    ended = threading.Event()
    reasons: list[OllamaError] = []
    has_deadline = warm_up_seconds < math.inf

    def hopeless() -> OllamaError | None:
        while not ended.wait(POLL_SECONDS if has_deadline else SLOW_POLL_SECONDS):
            events = endpoint.history(log_position).events
            if len(gone := events.of(RunnerGone)) >= GONE_LINES:
                return error_for(f"its runner ended as it started ({gone[-1].how})")
            if has_deadline and events.last(WarmingUp) and not ended.wait(warm_up_seconds):
                return SlowWarmUp(f"no first token within {warm_up_seconds:.1f} s")
        return None

    def watch() -> None:
        with suppress(OSError):
            if reason := hopeless():
                reasons.append(reason)
                endpoint.client.hang_up()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except OllamaError as failure:
        if reasons:
            raise reasons[0] from failure
        raise
    finally:
        ended.set()
