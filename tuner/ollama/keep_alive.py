"""How long a server keeps each model loaded. A reload or an eviction makes it forget."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from tuner.core.deadline import Deadline, OutOfTime
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.ollama.errors import OllamaError
from tuner.ollama.remote_client import RemoteClient, entry_for

RESTORE_SECONDS = 120
_USUAL_STAY_SECONDS = 300
_FOR_EVER_SECONDS = 1e9  # Ollama lists `keep_alive: -1` as an expiry in 292 years

Entry = Mapping[str, Any]  # a row of /api/ps


@contextmanager
def keeping_models_loaded(client: RemoteClient, used: str, progress: Progress) -> Iterator[None]:
    """Afterwards, every model stays as long as it would have without our calls to `used`."""
    found = client.loaded()
    try:
        yield
    finally:
        try:
            with RemoteClient(client.address, Deadline(RESTORE_SECONDS), progress) as restorer:
                _restore(restorer, found, used, progress)
        except (TunerError, OllamaError, OutOfTime):
            if found:
                names = ", ".join(entry["name"] for entry in found)
                progress.warn(
                    f"Your server had {names} loaded, and couldn't be put back as it was. "
                    "Check `ollama ps`, and load what is missing with your keep_alive."
                )


def _restore(
    client: RemoteClient, found: list[dict[str, Any]], used: str, progress: Progress
) -> None:
    listed = client.loaded()
    lost = [entry for entry in found if _is_lost(entry, entry_for(entry["name"], listed))]
    ours = entry_for(used, listed)
    if lost and ours and not entry_for(used, found):
        # Or the server might make room by evicting yet another of the user's.
        client.ask(client.naming(ours) | {"keep_alive": 0})
    for entry in lost:
        progress.stage(f"Loading {entry['name']} again, as it was")
        _load_as(client, entry)


def _is_lost(before: Entry, now: Entry) -> bool:
    """Any request renews a stay, so a later expiry is no change, unless it is now for ever."""
    left = _seconds_left(before)
    if left <= 0:
        return False
    if left > _FOR_EVER_SECONDS or _seconds_left(now) > _FOR_EVER_SECONDS:
        return min(left, _seconds_left(now)) <= _FOR_EVER_SECONDS
    return _seconds_left(now) < left - 1


def _load_as(client: RemoteClient, entry: Entry) -> None:
    left = _seconds_left(entry)
    # A short stay would stick, and make it reload for every later caller.
    stay = -1 if left > _FOR_EVER_SECONDS else max(round(left), _USUAL_STAY_SECONDS)
    context = entry.get("context_length")
    options = {"num_ctx": context} if context else {}
    client.preload(client.naming(entry) | {"options": options, "keep_alive": stay})


def _seconds_left(entry: Entry) -> float:
    try:
        return (datetime.fromisoformat(entry["expires_at"]) - datetime.now(UTC)).total_seconds()
    except (ValueError, KeyError, TypeError):
        return 0.0
