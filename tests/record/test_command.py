"""The file that `tune record` writes, what it says, and how it ends."""

import json
import os
import re
import resource
import shlex
import signal
import socket
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner

from tests.record.recorder import recording, soon
from tuner.cli import main
from tuner.core.route import Route

pytestmark = pytest.mark.slow

CALL = {"model": "m", "prompt": "Hi"}


def test_each_route_is_kept_in_order_with_its_time(recorder):
    started = datetime.now(UTC) - timedelta(milliseconds=1)
    for route in Route:
        recorder.http.post(f"{route}?beta=true", json=CALL)
    ended, lines = datetime.now(UTC), recorder.stop().lines()
    texts = [line.pop("time") for line in lines]
    assert lines == [{"url": route, "body": CALL} for route in Route]
    assert all(re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", text) for text in texts)
    times = [started, *map(datetime.fromisoformat, texts), ended]
    assert times == sorted(times)


def test_a_body_keeps_its_spelling_on_one_line(recorder):
    long = "x" * 3_000_000
    recorder.http.post("/api/chat", content=f'{{\r\n"z": 1.0,\n"a": "é\\n\\ud83d{long}"}}'.encode())
    recorder.http.post("/api/chat", content=b'{"a": "\xff"}')
    first, second = recorder.stop().file.read_text(encoding="utf-8").splitlines()
    assert first.endswith(f'"body": {{  "z": 1.0, "a": "é\\n\\ud83d{long}"}}}}')
    assert json.loads(second)["body"] == {"a": "\ufffd"}


def test_all_else_is_passed_on_but_not_kept(server, recorder):
    others = ("GET", "/api/chat"), ("POST", "/api/show"), ("DELETE", "/api/delete"), ("HEAD", "/")
    bodies = [b"", b"[]", b'{"a": ', b'{"a": NaN}', b"[" * 100_000]
    for method, path in others:
        assert recorder.http.request(method, path, json=CALL).status_code == 200
    for body in bodies:
        recorder.http.post("/api/chat", content=body)
    assert [(seen.command, seen.path) for seen in server.seen[:4]] == list(others)
    assert [seen.body for seen in server.seen[4:]] == bodies
    assert not recorder.stop().file.exists()
    assert "Nothing was recorded" in recorder.texts[0]
    assert "Left out 5 requests" in recorder.texts[0]


def no_umask():
    os.umask(0)


def test_only_the_owner_can_read_the_file_and_the_screen_says_what_it_holds(server):
    with recording(prepare=no_umask) as recorder:
        assert recorder.file.stat().st_mode & 0o777 == 0o600
        recorder.http.post("/api/generate", json=CALL)
    assert all("holds the full text of your requests" in text for text in recorder.texts)
    for setting in ("OLLAMA_HOST={} ", "OPENAI_BASE_URL={}/v1 ", "ANTHROPIC_BASE_URL={} "):
        assert setting.format(recorder.url) in recorder.said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_ends_with_the_commands_for_the_most_used_text_model(server, number):
    with recording(file="my calls.jsonl") as recorder:
        for model in ("rare", "it's", "it's", ["no name"]):
            recorder.http.post("/v1/responses", json={"model": model, "input": "Hi"})
        for _ in range(3):
            recorder.http.post("/api/embed", json={"model": "embedder", "input": "Hi"})
            recorder.http.post("/api/generate", json={"model": "only-loaded"})
        *_, diagnose, _, tune = recorder.stop(number).texts[0].splitlines()
    call = ["--model", "it's", "--prompt-file", "my calls.jsonl"]
    assert shlex.split(tune) == ["tune", *call]
    assert shlex.split(diagnose) == ["tune", "diagnose", *call]


def test_a_recording_of_embeddings_alone_ends_with_their_model(server):
    with recording("--json") as recorder:
        recorder.http.post("/api/embed", json={"model": "embedder", "input": "Hi"})
    assert recorder.result["tune"] == "tune --model embedder --prompt-file calls.jsonl"


def test_json_is_one_object(server):
    with recording("--json", "--host", server.url) as recorder:
        recorder.http.post("/api/generate", json=CALL)
    call = f"--model m --prompt-file calls.jsonl --host {server.url}"
    assert recorder.result == {
        "file": "calls.jsonl",
        "private": True,
        "host": server.url,
        "requests": 1,
        "routes": {"/api/generate": 1},
        "skipped": 0,
        "lost": 0,
        "model": "m",
        "tune": f"tune {call}",
        "diagnose": f"tune diagnose {call}",
    }


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_an_end_in_mid_answer_leaves_the_request_in_the_file(server, recorder, number, status):
    over = threading.Event()

    def answer(exchange):
        exchange.read()
        exchange.start()
        over.wait(300)

    server.answer = answer
    with recorder.http.stream("POST", "/api/generate", json=CALL) as response:
        soon(lambda: recorder.file.stat().st_size)
        recorder.stop(number, status)
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()
    over.set()
    assert [line["body"] for line in recorder.lines()] == [CALL]


def little_room():
    sys.dont_write_bytecode = True  # Python would leave half a .pyc, which breaks later imports.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def test_a_full_disk_costs_lines_but_no_answers(server):
    with recording(prepare=little_room) as recorder:
        for prompt in ("first", "x" * 2000, "last"):
            assert recorder.http.post("/api/generate", json={"prompt": prompt}).text == "fine"
        recorder.stop(status=1)
    assert [line["body"]["prompt"] for line in recorder.lines()] == ["first", "last"]
    assert "Can't write calls.jsonl" in recorder.said
    assert "1 request couldn't be written" in recorder.said


def refusal(*arguments):
    any_port = () if "--port" in arguments else ("--port", "0")
    ended = CliRunner().invoke(main, ["record", *any_port, *map(str, arguments)])
    assert ended.exit_code == 2, ended.output
    return ended.stderr


def test_nothing_that_exists_is_written_to():
    Path("calls.jsonl").write_text("mine")
    Path("link").symlink_to("target")
    assert "exists already" in refusal()
    assert "exists already" in refusal("-o", "link")
    assert Path("calls.jsonl").read_text() == "mine" and not Path("target").exists()


def test_bad_input_names_its_fix_and_leaves_no_file(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "in use. Choose another with --port" in refusal("--port", port)
        monkeypatch.setenv("OLLAMA_HOST", f"localhost:{port}")
        assert "on to itself, as OLLAMA_HOST" in refusal("--port", port)
    assert "another place with -o" in refusal("-o", "missing/calls.jsonl")
    assert "Name one" in refusal("-o", "-")
    monkeypatch.setenv("http_proxy", "socks5://me:secret@proxy.invalid")
    said = refusal("--host", "gpu.invalid")
    assert "Give an http:// one" in said and "secret" not in said
    assert list(Path().iterdir()) == []
