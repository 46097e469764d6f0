"""The recorder's HTTP server on loopback."""

import asyncio
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from aiohttp import web

from tuner.core.errors import BadInput
from tuner.record.relay import Relay

LOOPBACK = "127.0.0.1"
MAX_HEADER_BYTES = 2**20  # as in Ollama; a browser's cookies can exceed aiohttp's 8 kB
PARTING_SECONDS = 0.2  # for answers that are under way at the end

# A malformed request gets a 400. aiohttp would also print it, credentials and all.
_SILENT = logging.Logger(__name__, logging.CRITICAL)


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        why = os.strerror(error.errno) if os.name == "posix" and error.errno else error.strerror
        raise BadInput(f"Can't listen on port {port}: {why}. Choose another with --port.") from None


@contextmanager
def serving(listener: socket.socket, relay: Relay) -> Iterator[None]:
    """In a thread of its own, so that Ctrl-C never lands in the middle of a request."""
    loop = asyncio.new_event_loop()
    runner = loop.run_until_complete(_start(listener, relay))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(_stop(runner, relay), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _start(listener: socket.socket, relay: Relay) -> web.AppRunner:
    application = web.Application()
    application.router.add_route("*", r"/{path:[\s\S]*}", relay.handle)
    runner = web.AppRunner(
        application,
        handler_cancellation=True,  # when the client hangs up
        auto_decompress=False,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        shutdown_timeout=PARTING_SECONDS,
        access_log=None,
        logger=_SILENT,
    )
    await relay.upstream.open()
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner


async def _stop(runner: web.AppRunner, relay: Relay) -> None:
    await runner.cleanup()
    await relay.upstream.close()
