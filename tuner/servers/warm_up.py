"""A deadline for llama-server's warm-up, which is part of a load.

Reading the weights may rightly take an hour, so a load has no deadline. The warm-up that ends it
is only a token or two, and takes minutes under hopeless settings.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tuner.ollama.errors import OllamaError, TimedOut
from tuner.ollama.log.events import WarmingUp
from tuner.servers.endpoint import Endpoint

POLL_SECONDS = 0.25


class SlowWarmUp(TimedOut):
    pass


@contextmanager
def limited_warm_up(endpoint: Endpoint, log_position: int, seconds: float) -> Iterator[None]:
    if seconds == math.inf:
        yield
        return
    ended = threading.Event()
    late = threading.Event()

    def monitor() -> None:
        with suppress(OSError):
            while not endpoint.history(log_position).events.last(WarmingUp):
                if ended.wait(POLL_SECONDS):
                    return
            if not ended.wait(seconds):
                late.set()
                endpoint.client.hang_up()

    threading.Thread(target=monitor, daemon=True).start()
    try:
        yield
    except OllamaError as failure:
        if late.is_set():
            raise SlowWarmUp(f"no first token within {seconds:.1f} s") from failure
        raise
    finally:
        ended.set()
