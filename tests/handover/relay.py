"""A relay to a real Ollama, with which a test plays a failure or a newer release."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def relay_to(server):
    """Each of its `routes` gets a body and the function that passes one on, and gives a reply."""
    routes = {}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            def send(body):
                reply = server.http.request(self.command, self.path, json=body)
                return reply.status_code, reply.json() if reply.content else None

            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.loads(data) if data else None
            status, reply = routes[self.path](body, send) if self.path in routes else send(body)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b"" if reply is None else json.dumps(reply).encode())

        do_GET = do_HEAD = do_POST = do_DELETE = answer

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield SimpleNamespace(host=f"127.0.0.1:{relay.server_port}", routes=routes)
        finally:
            relay.shutdown()
