"""The connection to the user's Ollama, which adds nothing to a request but its credentials."""

import urllib.request
from contextlib import AbstractAsyncContextManager, suppress

import aiohttp
import httpx
from multidict import CIMultiDict
from yarl import URL

from tuner.core.errors import BadInput
from tuner.ollama.address import Address

CONNECT_SECONDS = 30  # the only limit: a load or a long prompt can take any time


class Upstream:
    _session: aiohttp.ClientSession

    def __init__(self, address: Address) -> None:
        self.address = address
        self._proxy = _proxy_for(address)
        # The same certificates as the other commands trust.
        self._certificates = address.url.scheme != "https" or httpx.create_ssl_context()

    async def open(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._certificates),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
        )

    async def close(self) -> None:
        await self._session.close()

    def send(
        self,
        method: str,
        target: str,
        headers: CIMultiDict[str],
        body: bytes | aiohttp.StreamReader | None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """Leaving the block early hangs up, and Ollama then stops working on the request."""
        headers = headers.copy()
        headers.update(self.address.headers)  # over the dummy key that many clients must send
        url = URL(f"{self.address}{target}", encoded=True)
        return self._session.request(
            method, url, headers=headers, data=body, proxy=self._proxy, allow_redirects=False
        )


def _proxy_for(address: Address) -> URL | None:
    """aiohttp's own look-up would ignore ALL_PROXY, and take a thread for each request."""
    if address.on_loopback or urllib.request.proxy_bypass(address.url.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    setting = proxies.get(address.url.scheme) or proxies.get("all")
    if not setting:
        return None
    with suppress(ValueError):
        proxy = URL(setting if "://" in setting else f"http://{setting}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise BadInput(  # its address isn't quoted, as it may hold a password
        "The proxy in ALL_PROXY, HTTP_PROXY or HTTPS_PROXY can't be used. Give an http:// "
        "one, or unset it."
    )
