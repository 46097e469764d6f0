"""Which requests the dashboard answers."""

import ipaddress
import json
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

# optuna-dashboard's pages read by GET alone. Its other routes write, or ask a language model.
READING_METHODS = ("GET", "HEAD")
MAX_REFUSED_BODY_BYTES = 1_000_000


def local_and_read_only(application: WSGIApplication) -> WSGIApplication:
    def checked(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if not _is_loopback(request.get("HTTP_HOST", "")):
            reason = "The dashboard answers only at localhost. From elsewhere, use an SSH tunnel."
            return _refuse(request, respond, reason)
        if request["REQUEST_METHOD"] not in READING_METHODS:
            return _refuse(request, respond, "The dashboard is read-only.")
        return application(request, respond)

    return checked


def _is_loopback(host: str) -> bool:
    """A web site can point its own name at 127.0.0.1. Any port will do, as a tunnel has its own."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in ("localhost", "localhost.") or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def _refuse(request: WSGIEnvironment, respond: StartResponse, reason: str) -> list[bytes]:
    with suppress(ValueError):  # a body left unread resets the connection, and loses the answer
        length = int(request.get("CONTENT_LENGTH", ""))
        if 0 < length <= MAX_REFUSED_BODY_BYTES:
            request["wsgi.input"].read(length)
    respond("403 Forbidden", [("Content-Type", "application/json")])
    return [json.dumps({"reason": reason}).encode()]  # the form that the pages show
