"""One request on its way to Ollama, and its answer on the way back."""

import secrets
from http import HTTPStatus

import aiohttp
from aiohttp import web

from tuner.core.progress import Progress
from tuner.core.route import Route
from tuner.record.headers import is_local_host, passed_on
from tuner.record.recording import Recording
from tuner.record.upstream import Upstream

_ROUTES = {route.value: route for route in Route}


class Relay:
    def __init__(self, upstream: Upstream, recording: Recording, progress: Progress) -> None:
        self.upstream, self._recording, self._progress = upstream, recording, progress
        self._mark = f"1.1 tune-{secrets.token_hex(4)}"  # to know a request that comes back
        self._warned: set[HTTPStatus] = set()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        address = self.upstream.address
        if not is_local_host(request.headers.get("Host", "")):
            words = "The recorder refused a Host header that isn't local. Call it at 127.0.0.1."
            return self._error(HTTPStatus.FORBIDDEN, words)
        if any(self._mark in via for via in request.headers.getall("Via", [])):
            words = f"{address} leads back to the recorder. Give it Ollama's address with --host."
            return self._error(HTTPStatus.LOOP_DETECTED, words)

        body = await self._body(request)
        headers = passed_on(request.headers)
        headers.add("Via", self._mark)
        target = request.rel_url.raw_path_qs
        try:
            async with self.upstream.send(request.method, target, headers, body) as answer:
                return await _stream_back(answer, request)
        except (aiohttp.ClientError, OSError) as error:
            words = f"The recorder got no answer from {address} ({_cause(error)})."
            return self._error(HTTPStatus.BAD_GATEWAY, f"{words} Check that Ollama runs there.")

    async def _body(self, request: web.Request) -> bytes | aiohttp.StreamReader | None:
        """Only what is recorded is held in memory. An upload of weights streams through."""
        route = _ROUTES.get(request.path)
        if request.method != "POST" or route is None:
            return request.content if request.body_exists else None
        body = await request.content.read()
        self._recording.add(route, body)
        return body

    def _error(self, status: HTTPStatus, words: str) -> web.Response:
        """In Ollama's form. The screen shows it too, as an application may swallow it."""
        if status not in self._warned:
            self._warned.add(status)
            self._progress.warn(words)
        return web.json_response({"error": words}, status=status)


async def _stream_back(answer: aiohttp.ClientResponse, request: web.Request) -> web.StreamResponse:
    headers = passed_on(answer.headers)
    response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
    try:
        await response.prepare(request)
        async for block in answer.content.iter_any():
            await response.write(block)
    except (aiohttp.ClientError, OSError):
        # An answer that broke off must not look whole to the client.
        if request.transport:
            request.transport.close()
    return response


def _cause(error: Exception) -> str:
    """Only the system's words are quoted. aiohttp's own can hold a proxy's password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status}"
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error)
    if isinstance(error, TimeoutError):
        return "no connection in time"
    return "the connection dropped"
