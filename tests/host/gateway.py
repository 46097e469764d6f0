"""A reverse proxy that wants a token, and fails when it is told to."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "s3cret-t0ken-1234"


class Gateway(ThreadingHTTPServer):
    """`fail(path, body)` gives a status, "drop" to hang up in mid-answer, or None."""

    def __init__(self, upstream=None, fail=lambda path, body: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.fail, self.seen, self.headers = upstream, fail, [], {}
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        gateway, data = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.loads(data or "{}")
        gateway.seen.append((self.path, body))
        gateway.headers = self.headers
        allowed = self.headers.get("authorization") == f"Bearer {TOKEN}"
        failure = gateway.fail(self.path, body) if allowed else 401
        if isinstance(failure, int):
            with suppress(OSError):  # the status is all that the client waits for
                self._start(failure, "text/html")
                self._send(f"<p>You sent {self.headers}</p>".encode(), b"")
        elif not gateway.upstream:
            self._start(200, "application/json")
            self._send(b'{"version": "0.24.0"}', *([] if failure else [b""]))
        else:
            request = self.command, self.path
            with suppress(OSError), gateway.upstream.stream(*request, content=data) as response:
                self._start(response.status_code, response.headers["content-type"])
                for block in response.iter_raw():
                    self._send(block)
                    if failure:
                        return
                self._send(b"")

    do_POST = do_GET

    def _start(self, status, kind):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("transfer-encoding", "chunked")
        self.send_header("connection", "close")
        self.end_headers()

    def _send(self, *blocks):
        for block in blocks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(block), block))

    def log_message(self, *arguments):
        pass
