"""`ollama serve`, as the stand-in does it."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.standin import UNKNOWN
from tests.standin.faults import Cut, Faults
from tests.standin.library import Refused
from tests.standin.ollama import Ollama
from tests.standin.runner import MIB

NOISE = 0.002  # so little that the first look of confirmation sees a gain of a tenth


def _require_running(pid):
    if sys.platform == "win32":  # where signal 0 is Ctrl-C
        raise ProcessLookupError
    os.kill(pid, 0)


class Cards:
    """A file for each process that uses the cards. The stand-in NVML reads them too."""

    def __init__(self, folder):
        self.own, self.written = Path(folder) / str(os.getpid()), ""

    def others(self, index):
        total = 0
        for path in self.own.parent.glob("[0-9]*"):
            with suppress(OSError):
                _require_running(int(path.name))
                rows = [line.split() for line in path.read_text().splitlines()]
                total += sum(
                    int(row[1]) for row in rows if path != self.own and row[0] == str(index)
                )
        return total * MIB

    def publish(self, ollama):
        runner, text = ollama.runner, ""
        for at, device in enumerate(runner.devices if runner else []):
            busy, mib = (ollama.busy or [0] * 8)[at], runner.taken(device, ollama.deepest) // MIB
            text += (
                f"{device.index} {mib} {busy * 100:.0f} {device.card.watts * busy * 0.8:.0f} 0\n"
            )
        if text != self.written:
            draft = self.own.with_name(f"new-{self.own.name}-{threading.get_ident()}")
            with suppress(OSError):
                draft.write_text(text)
                draft.replace(self.own)
                self.written = text


class Slots:
    """First come, first served."""

    def __init__(self, count, longest_queue):
        self.count, self.longest_queue = count, longest_queue
        self.line, self.moved = deque(), threading.Condition()

    @property
    def in_use(self):
        return max(min(len(self.line), self.count), 1)

    @contextmanager
    def taken(self):
        with self.moved:
            if len(self.line) >= self.count + self.longest_queue:
                raise Refused(503, "server busy, please try again.")
            self.line.append(ticket := object())
            self.moved.wait_for(lambda: self.line.index(ticket) < self.count)
        try:
            yield
        finally:
            with self.moved:
                self.line.remove(ticket)
                self.moved.notify_all()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True
    started = False

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server = self.server
        with suppress(ConnectionError, Cut):
            try:
                if self.path not in ("/api/generate", "/api/chat"):
                    server.faults.reach(self.path)
                    return self._start(200, server.ollama.answer(self.path, body))
                arrived = time.monotonic()
                with server.slots.taken(), ExitStack() as alone:
                    alone.enter_context(server.reading)
                    self._generate(body, time.monotonic() - arrived, alone.close)
            except Refused as refusal:
                server.cards.publish(server.ollama)
                self._start(refusal.args[0], {"error": refusal.args[1]})
        return None

    do_GET = do_POST

    def _generate(self, body, queued, let_others_read):
        """Prompts are read one at a time, and answers are made together."""
        server, due, chunks = self.server, time.monotonic(), []
        asks = body.get("prompt") or body.get("messages")
        server.faults.reach("prompt" if asks else "load" if "options" in body else "")
        for step in server.ollama.generate(body):
            server.cards.publish(server.ollama)
            server.ollama.answering = server.slots.in_use
            if not isinstance(step, dict):
                due += step / server.speed
                time.sleep(max(due - time.monotonic(), 0))
                continue
            let_others_read()
            server.faults.reach("answer" if len(chunks) == 4 else "")
            step |= {k: int(v / server.speed) or 1 for k, v in step.items() if "_duration" in k}
            for name in step.keys() & {"load_duration", "total_duration"}:
                step[name] += int(queued * 1e9)
            chunks.append(step | {"created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ")})
            if body.get("stream", True):
                self._start(200, chunks[0]) if len(chunks) == 1 else self._send(chunks[-1])
        if not body.get("stream", True):
            whole = chunks[-1] | {"response": "".join(chunk["response"] for chunk in chunks)}
            logprobs = [entry for chunk in chunks for entry in chunk.get("logprobs", [])]
            self._start(200, whole | ({"logprobs": logprobs} if logprobs else {}))

    def _start(self, status, value):
        if not self.started:
            self.started = True
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
        self._send(value)

    def _send(self, value):
        self.wfile.write(json.dumps(value).encode() + b"\n")

    def log_message(self, *arguments):
        pass


def main(machine, version, speed, folder):
    if sys.argv[1:] != ["serve"]:
        sys.exit("Error: the stand-in can only serve")

    def log(text):
        text = text.swapcase()[::-1] if version == UNKNOWN else text
        with suppress(OSError):
            os.write(2, text.encode())

    variables, faults = dict(os.environ), Faults(Path(folder).parent)
    faults.reach("start-up")
    if variables.get("STANDIN_RUNNER"):  # a child that outlives a killed server, as Ollama's do
        subprocess.Popen([sys.executable, "-ISc", "import time; time.sleep(600)"])
    host, port = variables["OLLAMA_HOST"].rsplit(":", 1)
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer((host, int(port)), Handler)
    server.speed, server.cards, server.faults = speed, Cards(folder), faults
    queue = int(variables.get("OLLAMA_MAX_QUEUE") or 512)
    server.slots = Slots(int(variables.get("OLLAMA_NUM_PARALLEL") or 1), queue)
    server.reading = threading.Lock()
    server.ollama = Ollama(machine, version, variables, log, server.cards.others)
    server.ollama.noise = NOISE
    server.serve_forever()
