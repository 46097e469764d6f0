import copy
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.record.recorder import recording


class Exchange(BaseHTTPRequestHandler):
    """One request as the server behind the recorder sees it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        exchange = copy.copy(self)  # as this object also serves the connection's next request
        self.server.seen.append(exchange)
        self.server.answer(exchange)
        self.close_connection = exchange.close_connection

    do_GET = do_HEAD = do_DELETE = do_POST

    def read(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def start(self, status=200, headers=()):
        self.send_response(status)
        for name, value in [*headers, ("Transfer-Encoding", "chunked")]:
            self.send_header(name, value)
        self.end_headers()

    def send(self, *blocks):
        """An empty block ends the answer."""
        for block in blocks if self.command != "HEAD" else ():
            self.wfile.write(b"%x\r\n%s\r\n" % (len(block), block))

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    """Stands where Ollama would. A test may replace `answer`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url, self.seen = f"http://127.0.0.1:{self.server_port}", []

    def answer(self, exchange):
        exchange.read()
        exchange.start()
        exchange.send(b"fine", b"")


@pytest.fixture
def server(monkeypatch):
    with Server() as server:
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def recorder(server):
    with recording() as recorder:
        yield recorder
