"""The demo model's download, from a stand-in for Hugging Face."""

import hashlib
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.models import demo_model

REPOSITORY = demo_model.REPOSITORIES[0]
COMMIT = "a" * 40
CONTENTS = {name: name.encode() * 100 for name in (*demo_model.FILES, "unwanted.onnx")}
SIZE = sum(len(CONTENTS[name]) for name in demo_model.FILES)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.headers.append(self.headers)
        path = self.path.partition("?")[0]
        if "/tree/" in path:
            files = [
                {"type": "file", "path": name, "size": len(data), "oid": COMMIT}
                for name, data in CONTENTS.items()
            ]
            self.body = json.dumps(files).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in CONTENTS]
            self.body = json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode()
        else:
            self.body = CONTENTS[path.rpartition("/")[2]]
        self.send_response(200)
        self.send_header("Content-Length", len(self.body))
        self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        if "/resolve/" in self.path:
            self.server.fetching.set()
            self.server.may_send.wait()
        self.wfile.write(self.body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.headers = []
        server.fetching = threading.Event()
        server.may_send = threading.Event()
        server.may_send.set()
        server.handle_error = lambda *_: None  # a client that was stopped
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "own"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "own" / "hub"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.may_send.set()
        server.shutdown()


class Watching(Progress):
    def __init__(self, hub, arrived):
        self.hub = hub
        self.arrived = arrived

    @contextmanager
    def download(self, what, size):
        assert size == SIZE and not self.hub.fetching.is_set()
        yield self.arrived


def test_the_files_arrive_with_no_token_sent_and_nothing_else_left(hub):
    counts = []
    demo_model.download(REPOSITORY, Path("model"), Watching(hub, counts.append))
    fetched = {path.name: path.read_bytes() for path in Path("model").iterdir()}
    assert fetched == {name: CONTENTS[name] for name in demo_model.FILES}
    assert counts[-1] == SIZE
    assert not any("Authorization" in headers for headers in hub.headers)
    assert not Path("own").exists()


def test_a_full_disk_is_found_before_any_file_is_fetched(hub, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(TunerError, match=f"Downloading {REPOSITORY} needs"):
        demo_model.download(REPOSITORY, Path("model"), Progress())
    assert not hub.fetching.is_set()


def test_ctrl_c_does_not_wait_for_a_file(hub):
    pressed = []

    def press_ctrl_c(arrived):
        if hub.fetching.is_set():
            pressed.append(time.monotonic())
            raise KeyboardInterrupt

    hub.may_send.clear()
    before = psutil.Process().children()
    with pytest.raises(KeyboardInterrupt):
        demo_model.download(REPOSITORY, Path("model"), Watching(hub, press_ctrl_c))
    assert time.monotonic() - pressed[0] < 5
    assert psutil.Process().children() == before


def test_a_hub_that_is_down_gives_a_message(hub):
    hub.shutdown()
    hub.server_close()
    builder = SimpleNamespace(kept=lambda name: None, scratch=Path(), progress=Progress())
    with pytest.raises(TunerError, match=r"from Hugging Face failed: .*refused.*\nGet one with"):
        demo_model.get_demo_model(builder)
