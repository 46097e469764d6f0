import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tuner.core.deadline import Deadline
from tuner.ollama.client import Client
from tuner.ollama.errors import BrokeOff, OllamaError, TimedOut

PIECES = ["a\x85b", "c\u2028d", ""]


class Handler(BaseHTTPRequestHandler):
    """Like Ollama, it keeps connections open, and leaves these characters unescaped."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.ports.append(self.client_address[1])
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in PIECES:
            line = json.dumps({"response": piece, "done": not piece}, ensure_ascii=False) + "\n"
            for part in (line.encode()[:16], line.encode()[16:]):  # in mid-character
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")


def test_timed_calls_share_a_connection_and_only_a_newline_ends_a_chunk():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ports = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with closing(Client(f"http://127.0.0.1:{server.server_port}", Deadline())) as client:
            answers = [client.generate({"prompt": "Hi"}, 10).pieces for _ in range(3)]
        server.shutdown()
    assert answers == [PIECES] * 3
    assert len(set(server.ports)) == 1


class Scripted(Client):
    """A chunk each second, and then perhaps a failure."""

    def __init__(self, chunks, failure=None):
        self.chunks = chunks
        self.failure = failure

    def stream(self, body, seconds):
        yield from enumerate(self.chunks, 1)
        if self.failure:
            raise self.failure("as scripted")


@pytest.mark.parametrize(
    "chunks",
    [
        [{"thinking": "a"}, {"thinking": "b"}, {"response": "c"}],
        [{"message": {key: "a"}} for key in ("thinking", "thinking", "content")],
        [{"response": piece} for piece in ("<think>", "</think>", "c")],
    ],
    ids=["generate", "chat", "tags"],
)
def test_an_answer_that_runs_out_of_time_keeps_its_pace_and_its_thinking(chunks):
    reply = Scripted(chunks, TimedOut).listen({}, 3)
    assert (reply.done, reply.timing.answer_tokens, reply.timing.seconds_per_token) == (False, 3, 1)
    assert (reply.thinking_tokens, reply.thinking_until, reply.queue_seconds) == (2, 2, 0)
    assert Scripted(chunks).listen({}, 3, longest_gap=0.5).timing.answer_tokens == 2
    with pytest.raises(BrokeOff):
        Scripted(chunks).generate({}, 3)


def test_only_a_deadline_ends_listening_quietly():
    assert Scripted([], TimedOut).listen({}, 3) is None
    with pytest.raises(OllamaError):
        Scripted([{"response": "a"}], OllamaError).listen({}, 3)


def test_a_queue_is_the_wait_that_was_neither_loading_nor_reading():
    seconds = {"total": 2, "load": 0.1, "prompt_eval": 0.2, "eval": 1}
    last = {f"{part}_duration": value * 1e9 for part, value in seconds.items()} | {"done": True}
    reply = Scripted([{"response": "a"}, last]).generate({}, 3)
    assert reply.queue_seconds == pytest.approx(0.7)
