"""Where a running server is, and what lets us in. Credentials go no further than a request."""

import base64
import os
import re
import socket
import sys
from dataclasses import dataclass, field

import httpx

from tuner.core.errors import BadInput

DEFAULT_PORT = 11434
TOKEN_VARIABLE, HEADERS_VARIABLE = "OLLAMA_API_KEY", "TUNER_HEADERS"
BAD_PROXY = ImportError, ValueError, httpx.InvalidURL  # from httpx, for SOCKS or a mistyped one


def server_url(setting: str | None = None, source: str = "OLLAMA_HOST") -> httpx.URL:
    """Where the user's server listens, from OLLAMA_HOST as Ollama reads it."""
    setting = (os.environ.get("OLLAMA_HOST", "") if setting is None else setting).strip("\"' ")
    if "://" not in setting:
        setting = f"127.0.0.1{setting}" if setting[:1] in ("", ":") else setting
        address, slash, path = setting.partition("/")
        port = "" if ":" in address.rpartition("@")[2].rpartition("]")[2] else f":{DEFAULT_PORT}"
        setting = f"http://{address}{port}{slash}{path}"
    try:
        url = httpx.URL(setting)
        valid = url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16
    except (httpx.InvalidURL, ValueError):
        valid = False
    if not valid:  # the text isn't quoted, as it may hold a password
        raise BadInput(f"{source} is no address. Write it as HOST:PORT or https://HOST.")
    is_ipv4 = url.host in ("0.0.0.0", "::") or _is_slow_by_name(url)
    return url.copy_with(host="127.0.0.1") if is_ipv4 else url


def _is_slow_by_name(url: httpx.URL) -> bool:
    """Windows tries ::1 first, and takes 2 s to give up. A server in WSL may be there alone."""
    if (sys.platform, url.scheme, url.host) != ("win32", "http", "localhost"):
        return False
    with socket.socket() as probe:
        probe.settimeout(0.2)
        return not probe.connect_ex(("127.0.0.1", url.port or 80))


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or bool(re.fullmatch(r"127(\.\d+){3}", host))


@dataclass(frozen=True)
class Address:
    url: httpx.URL  # fit to be printed and stored
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, host: str | None) -> "Address":
        """From `--host`, or else from OLLAMA_HOST."""
        if host is not None and not host.strip():
            raise BadInput("--host is empty. Give it a URL, or leave it out.")
        url = server_url(host, "OLLAMA_HOST" if host is None else "--host")
        if url.query:
            raise BadInput(
                f"The server's address can't have a query. Put a key in {TOKEN_VARIABLE} "
                f"or {HEADERS_VARIABLE}."
            )
        headers = {}
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            if not (token.isascii() and token.isprintable()):
                raise BadInput(f"{TOKEN_VARIABLE} must be one line of ASCII. Copy it again.")
            headers["authorization"] = f"Bearer {token}"
        if url.userinfo:
            pair = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            headers["authorization"] = f"Basic {pair}"
        # Clients of the OpenAI kind are given the address with /v1.
        path = re.sub(r"(/v1|/api)?/*$", "", url.path, count=1)
        return cls(url.copy_with(userinfo=b"", path=path, fragment=None), headers | _headers())

    def __str__(self) -> str:
        return str(self.url).rstrip("/")

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.url.host)

    def without_secrets(self, text: str) -> str:
        """A gateway may quote the request's headers in its complaint."""
        for value in self.headers.values():
            if len(secret := value.rpartition(" ")[2]) >= 4:
                text = text.replace(secret, "***")
        return text


def _headers() -> dict[str, str]:
    headers = {}
    for number, line in enumerate(os.environ.get(HEADERS_VARIABLE, "").splitlines(), 1):
        if match := re.fullmatch(r"([\w-]+) *: *([ -~]+)", line.strip(), re.ASCII):
            headers[match[1].lower()] = match[2]
        elif line.strip():
            raise BadInput(
                f"Line {number} of {HEADERS_VARIABLE} is no header. Write one `Name: value` a "
                "line, in ASCII."
            )
    return headers
