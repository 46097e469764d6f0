"""Which headers pass through the recorder, and which callers."""

import ipaddress
import socket
from urllib.parse import urlsplit

from multidict import CIMultiDict, MultiMapping

# These are about one connection, and the recorder has its own on each side.
_OF_ONE_CONNECTION = (
    *("connection", "expect", "host", "keep-alive", "proxy-authenticate", "proxy-authorization"),
    *("proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"),
)
_LOCAL_ENDINGS = ".localhost", ".local", ".internal"


def passed_on(headers: MultiMapping[str]) -> CIMultiDict[str]:
    named = ",".join(headers.getall("Connection", [])).lower().split(",")
    dropped = {*_OF_ONE_CONNECTION, *map(str.strip, named)}
    return CIMultiDict([pair for pair in headers.items() if pair[0].lower() not in dropped])


def is_local_host(header: str) -> bool:
    """False for a name that a web page could have pointed at this machine (DNS rebinding).

    Ollama refuses the same names, but sees only the Host header that the recorder sends it.
    """
    try:
        name = urlsplit(f"//{header}").hostname or ""
        if name in ("", "localhost", socket.gethostname().lower()):
            return True
        return name.endswith(_LOCAL_ENDINGS) or not ipaddress.ip_address(name).is_global
    except ValueError:
        return False
