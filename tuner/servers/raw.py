"""Requests in which the model continues a text as it is, without its template."""

from tuner.servers.protocol import Server
from tuner.servers.read_back import Loaded

# Penalties would alter the very token that is asked for.
GREEDY: dict[str, object] = {
    "temperature": 0,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


def raw_request(server: Server, loaded: Loaded, text: str, **options: object) -> dict[str, object]:
    # The text already says whether to think, and `think` here would only split the thoughts off.
    return server.request(loaded, text, **GREEDY | options) | {"raw": True, "think": False}
