"""A client for a server that isn't ours: behind a gateway, perhaps, and busy with other people."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import httpx

from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.progress import Progress
from tuner.ollama.address import BAD_PROXY, HEADERS_VARIABLE, TOKEN_VARIABLE, Address
from tuner.ollama.client import SHORT_SECONDS, Client
from tuner.ollama.errors import OllamaError, TimedOut

PAUSES = (1.0, 3.0, 8.0)  # before each new attempt
_GATEWAY_TIMEOUTS = (408, 504, 524)

T = TypeVar("T")


class Unreachable(TunerError):
    """No connection could be made."""


class Hiccup(TunerError):
    """A failure on the way to the server, which may be gone a moment later."""

    def __init__(self, message: str, if_lasting: type[OllamaError] | None = None) -> None:
        super().__init__(message)
        self.if_lasting = if_lasting  # set where the request itself may be to blame


class RemoteClient(Client):
    """Untimed requests are tried again. A timed one isn't: it would then hit the prefix cache."""

    def __init__(self, address: Address, deadline: Deadline, progress: Progress) -> None:
        self.address, self._progress = address, progress
        self._reached = False
        try:
            super().__init__(
                str(address),
                deadline,
                headers=address.headers,
                trust_env=not address.on_loopback,
                event_hooks={"response": [self._require_ollama]},
            )
        except BAD_PROXY:  # its address isn't quoted, as it may hold a password
            raise BadInput(
                "The proxy in ALL_PROXY, HTTP_PROXY or HTTPS_PROXY can't be used. Give an http:// "
                "one, or unset it."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def version(self) -> str:
        try:
            return super().version()
        except (OllamaError, KeyError, TypeError, AttributeError) as error:
            late = isinstance(error, TimedOut)
            what = "gives no answer" if late else "doesn't answer as Ollama does"
            raise TunerError(
                f"{self.address} {what}. Check the address, and that the server is running."
            ) from None

    def retrying(self, attempt: Callable[[], T]) -> T:
        for pause in PAUSES:
            try:
                return attempt()
            except Hiccup as hiccup:
                self._progress.note(f"{str(hiccup).splitlines()[0]} Trying again.")
                time.sleep(self._deadline.cap(pause))
        return attempt()

    def _json(
        self, method: str, path: str, body: object = None, seconds: float = SHORT_SECONDS
    ) -> dict[str, Any]:
        once = super()._json
        return self.retrying(lambda: once(method, path, body, seconds))

    def _require_ollama(self, response: httpx.Response) -> None:
        """A gateway's own page is never quoted: it may repeat the request's headers."""
        self._reached = True
        code = response.status_code
        said = f"{self.address} answered {code} {httpx.codes.get_reason_phrase(code)}".strip()
        if code in (401, 403, 407):
            sent = "Check" if self.address.headers else "Put"
            raise TunerError(
                f"{said}. {sent} your token in {TOKEN_VARIABLE}, or your headers in "
                f"{HEADERS_VARIABLE} (one `Name: value` a line)."
            )
        if code in _GATEWAY_TIMEOUTS:
            raise Hiccup(
                f"{said}: a gateway gave up waiting.\nRaise its timeout (nginx: "
                "proxy_read_timeout, with proxy_buffering off), or connect to Ollama directly.",
                TimedOut,
            )
        if code in (429, 503):
            raise Hiccup(f"{said}: it is busy.\nRun this again when it has less to do.")
        if code > 500:
            raise Hiccup(
                f"{said}: a gateway lost Ollama.\nCheck that the server behind it runs.",
                OllamaError,
            )
        if code >= 300 and "json" not in response.headers.get("content-type", ""):
            raise TunerError(
                f"{said}, which doesn't come from Ollama. Check the address and its scheme; "
                f"a login page needs {TOKEN_VARIABLE} or {HEADERS_VARIABLE}."
            )

    @contextmanager
    def _typed_failures(self, seconds: float) -> Iterator[None]:
        try:
            with super()._typed_failures(seconds):
                yield
        except OllamaError as failure:
            cause = failure.__cause__
            words = self.address.without_secrets(str(cause or failure))
            if isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout):
                raise (Hiccup if self._reached else Unreachable)(
                    f"Can't connect to {self.address} ({words}).\n"
                    "Check the address, and that the server is running."
                ) from None
            cut_short = isinstance(cause, json.JSONDecodeError) and cause.doc.startswith("{")
            if cut_short or isinstance(cause, httpx.NetworkError | httpx.ProtocolError):
                raise Hiccup(
                    f"The connection to {self.address} dropped.\nCheck the network and the server.",
                    OllamaError,
                ) from None
            raise type(failure)(self.address.without_secrets(str(failure))) from None


def entry_for(name: str, entries: list[dict[str, Any]]) -> Mapping[str, Any]:
    """A model's line in a listing, or an empty one. Like Ollama, this ignores letter case."""
    wanted = {name.lower(), f"{name.lower()}:latest"}
    return next((entry for entry in entries if entry["name"].lower() in wanted), {})


def is_on_mlx(entry: Mapping[str, Any]) -> bool:
    return (entry.get("details") or {}).get("format") == "safetensors"


def load_of(entry: Mapping[str, Any]) -> tuple[object, ...]:
    """What stays the same in a row of /api/ps until the model is loaded anew.

    MLX's size is no part of that: it is live memory, which grows with every cached prompt.
    """
    size = None if is_on_mlx(entry) else entry.get("size")
    return entry["name"], entry.get("digest"), entry.get("context_length"), size
