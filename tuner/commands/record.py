"""Pass an application's requests on to its Ollama until Ctrl-C, and keep them as a workload."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.ollama.address import DEFAULT_PORT, Address
from tuner.record import words
from tuner.record.recording import Recording
from tuner.record.relay import Relay
from tuner.record.server import LOOPBACK, listen, serving
from tuner.record.summary import Summary
from tuner.record.upstream import Upstream
from tuner.system.quoting import terminal_command
from tuner.system.signals import uninterrupted


def record(
    path: Path,
    host: str | None,
    port: int,
    progress: Progress,
    announce: Callable[[list[words.Step]], None],
) -> Summary:
    if str(path) == "-":
        raise BadInput("A recording goes to a file. Name one, as in -o calls.jsonl.")
    address = Address.of(host)
    _refuse_loop(address, host, port)
    upstream = Upstream(address)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(port))  # first, so that a taken port leaves no file
        recording = Recording(path, progress)
        stack.callback(recording.close)
        stack.enter_context(serving(listener, Relay(upstream, recording, progress)))
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        with suppress(KeyboardInterrupt):
            announce(words.opening(url, str(address), str(path), recording.private))
            _wait_for_ctrl_c()
        with suppress(KeyboardInterrupt), uninterrupted():  # a second one must cost no line
            stack.close()
    return _summary(recording, address, host)


def _refuse_loop(address: Address, host: str | None, port: int) -> None:
    if address.url.host in (LOOPBACK, "localhost") and address.url.port == port:
        source = "OLLAMA_HOST" if host is None else "--host"
        raise BadInput(
            f"The recorder would pass requests on to itself, as {source} and --port both mean "
            f"port {port}. Name your Ollama with --host, or choose another --port."
        )


def _wait_for_ctrl_c() -> None:
    while True:
        time.sleep(0.5)  # on Windows, Ctrl-C doesn't end a wait for a lock


def _summary(recording: Recording, address: Address, host: str | None) -> Summary:
    model = tune = diagnose = None
    if models := recording.text_models or recording.embedding_models:
        [(model, _)] = models.most_common(1)
        call = ["--model", model, "--prompt-file", str(recording.path)]
        there = [*call, "--host", str(address)]
        # Without --host, `tune` finds the local installation and may search its server settings.
        found = address.on_loopback and (host is None or address.url.port == DEFAULT_PORT)
        tune = terminal_command(["tune", *(call if found else there)])
        diagnose = terminal_command(["tune", "diagnose", *(call if found and not host else there)])
    return Summary(
        file=str(recording.path) if recording.routes else None,
        private=recording.private,
        host=str(address),
        requests=recording.routes.total(),
        routes={str(route): count for route, count in recording.routes.items()},
        skipped=recording.skipped,
        lost=recording.lost,
        model=model,
        tune=tune,
        diagnose=diagnose,
    )
