import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tuner.core.deadline import Deadline
from tuner.ollama.client import Client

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
