"""`ollama serve`, as the stand-in does it."""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.standin.ollama import Ollama, Refused
from tests.standin.runner import MIB


class Cards:
    """A file for each process that uses the cards. The stand-in NVML reads them too."""

    def __init__(self, folder):
        self.own, self.written = Path(folder) / str(os.getpid()), ""

    def others(self, index):
        total = 0
        for path in self.own.parent.glob("[0-9]*"):
            with suppress(OSError):
                os.kill(int(path.name), 0)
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
            draft = self.own.with_name(f"new-{self.own.name}")
            draft.write_text(text)
            draft.replace(self.own)
            self.written = text


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server = self.server
        with suppress(ConnectionError):
            try:
                if self.path != "/api/generate":
                    return self._start(200, server.ollama.answer(self.path, body))
                arrived = time.monotonic()
                with server.turn:
                    self._generate(body, time.monotonic() - arrived)
            except Refused as refusal:
                server.cards.publish(server.ollama)
                self._start(refusal.args[0], {"error": refusal.args[1]})
        return None

    do_GET = do_POST

    def _generate(self, body, queued):
        server, due, chunks = self.server, time.monotonic(), []
        for step in server.ollama.generate(body):
            server.cards.publish(server.ollama)
            if not isinstance(step, dict):
                due += step / server.speed
                time.sleep(max(due - time.monotonic(), 0))
                continue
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
        print(text, end="", file=sys.stderr, flush=True)

    host, port = os.environ["OLLAMA_HOST"].rsplit(":", 1)
    server = ThreadingHTTPServer((host, int(port)), Handler)
    server.speed, server.turn, server.cards = speed, threading.Lock(), Cards(folder)
    server.ollama = Ollama(machine, version, dict(os.environ), log, server.cards.others)
    server.serve_forever()
