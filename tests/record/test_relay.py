"""What passes through the recorder, in both directions."""

import gzip
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.record.recorder import recording, soon
from tuner.record.headers import is_local_host

CALL = {"model": "m", "prompt": "Hi"}


def test_a_request_arrives_as_it_would_without_the_recorder(server, recorder):
    body, target = gzip.compress(b"{}"), "/api/a%2Fb%0A?beta=true&x=%20+"
    headers = {"X-Api-Key": "k", "Content-Encoding": "gzip", "Cookie": "a=" + "b" * 20_000}
    del recorder.http.headers["User-Agent"], recorder.http.headers["Accept-Encoding"]
    for url in (server.url, recorder.url):
        recorder.http.post(url + target, content=body, headers=headers)
    direct, passed = server.seen
    del direct.headers["Connection"], passed.headers["Via"]
    assert (passed.path, passed.body) == (target, body)
    assert sorted(passed.headers.items()) == sorted(direct.headers.items())


def test_an_answer_is_not_followed_unpacked_or_remembered(server, recorder):
    packed = gzip.compress(b"moved")
    headers = [("Location", "/new"), ("Content-Encoding", "gzip")]
    headers += [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]

    def answer(exchange):
        exchange.start(307, headers)
        exchange.send(packed, b"")

    server.answer = answer
    with recorder.http.stream("GET", "/old") as response:
        assert (response.status_code, b"".join(response.iter_raw())) == (307, packed)
    assert {(name.lower(), value) for name, value in headers} <= {*response.headers.multi_items()}
    assert len(server.seen) == 1


def test_each_piece_arrives_before_the_next_is_made(server, recorder):
    taken, pieces = threading.Semaphore(0), [b"one", b" two\n", b"\xf0\x9f"]

    def answer(exchange):
        exchange.read()
        exchange.start()
        for piece in pieces:
            exchange.send(piece)
            taken.acquire(timeout=30)
        exchange.send(b"")

    server.answer, arrived = answer, []
    with recorder.http.stream("POST", "/api/generate", json=CALL) as response:
        for piece in response.iter_raw():
            arrived.append(piece)
            taken.release()
    assert arrived == pieces


def test_an_upload_reaches_the_server_before_it_is_whole(server, recorder):
    half = os.urandom(2_000_000)

    def halves():
        yield half
        soon(lambda: server.seen)
        yield half

    size = {"Content-Length": str(2 * len(half))}
    recorder.http.post("/api/blobs/sha256:0", content=halves(), headers=size)
    assert server.seen[0].body == half * 2


@pytest.mark.parametrize("answering", [False, True])
def test_a_client_that_hangs_up_ends_the_request(server, recorder, answering):
    waiting, ended = threading.Event(), threading.Event()

    def answer(exchange):
        exchange.read()
        if answering:
            exchange.start()
        waiting.set()
        if not exchange.rfile.read(1):
            ended.set()

    server.answer = answer
    with socket.create_connection(("127.0.0.1", recorder.port)) as client:
        client.sendall(b"POST /api/chat HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}")
        assert waiting.wait(20)
        assert not answering or b"200 OK" in client.recv(4096)
        assert not ended.is_set()
    assert ended.wait(20)


def test_an_answer_that_breaks_off_does_not_look_whole(server, recorder):
    def answer(exchange):
        exchange.read()
        exchange.start()
        exchange.send(b"half")
        exchange.close_connection = True

    server.answer = answer
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        recorder.http.post("/api/generate", json=CALL)


def test_no_request_waits_for_another(server, recorder):
    clients = 120  # more than aiohttp allows by default
    together = threading.Barrier(clients, timeout=15)

    def answer(exchange):
        exchange.read()
        together.wait()
        exchange.start()
        exchange.send(exchange.body, b"")

    def call(number):
        return http.post(f"{recorder.url}/api/chat", json={"n": number}).json()["n"]

    server.answer, unlimited = answer, httpx.Limits(max_keepalive_connections=0)
    with (
        httpx.Client(limits=unlimited, trust_env=False, timeout=20) as http,
        ThreadPoolExecutor(clients) as pool,
    ):
        assert list(pool.map(call, range(clients))) == list(range(clients))
    lines = recorder.stop().lines()
    assert sorted(line["body"]["n"] for line in lines) == list(range(clients))
    assert [line["time"] for line in lines] == sorted(line["time"] for line in lines)


def test_a_server_that_is_down_gives_an_error_like_ollamas():
    with recording() as recorder:
        response = recorder.http.post("/api/generate", json=CALL)
    assert response.status_code == 502
    assert os.environ["OLLAMA_HOST"] in response.json()["error"]
    assert response.json()["error"] in recorder.said


def test_a_foreign_host_header_is_neither_passed_on_nor_recorded(server, recorder):
    response = recorder.http.post("/api/generate", json=CALL, headers={"Host": "site.example"})
    assert response.status_code == 403 and not server.seen
    assert not recorder.stop().file.exists()


def test_local_host_headers_are_those_that_ollama_takes():
    local = ["LOCALHOST:1", "127.0.0.1:1", "[::1]:1", "0.0.0.0", "10.0.0.2", "host.docker.internal"]
    foreign = ["site.example:1", "localhost.site.example", "127.0.0.1.site.example", "[", "xlocal"]
    assert list(filter(is_local_host, local + foreign)) == local
    assert is_local_host(socket.gethostname())


def test_a_loop_by_way_of_another_server_ends_at_once(server, recorder):
    def answer(exchange):
        exchange.read()
        back = recorder.http.get(exchange.path, headers={"Via": exchange.headers["Via"]})
        exchange.start(back.status_code)
        exchange.send(back.content, b"")

    server.answer = answer
    response = recorder.http.get("/api/tags")
    assert response.status_code == 508 and "--host" in response.json()["error"]
    assert len(server.seen) == 1


def test_credentials_reach_the_server_and_nothing_else(server):
    host = server.url.replace("//", "//me:secret-1@") + "/ollama/v1"
    with recording("--host", host, TUNER_HEADERS="X-Team: secret-2") as recorder:
        own = {"Authorization": "Bearer secret-3", "X-Api-Key": "secret-4"}
        recorder.http.post("/v1/messages?key=secret-5", json=CALL, headers=own)
    (seen,) = server.seen
    assert seen.path == "/ollama/v1/messages?key=secret-5"
    assert seen.headers.get_all("Authorization") == ["Basic bWU6c2VjcmV0LTE="]
    assert (seen.headers["X-Team"], seen.headers["X-Api-Key"]) == ("secret-2", "secret-4")
    assert "secret" not in recorder.file.read_text() + "".join(recorder.texts)


@pytest.fixture
def proxy(server, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", server.url)
    return server


def test_a_remote_server_is_reached_through_the_proxy_and_named_in_the_commands(proxy):
    with recording("--json", OLLAMA_HOST="gpu.invalid") as recorder:
        assert recorder.http.post("/api/generate", json=CALL).text == "fine"
    assert proxy.seen[0].path == "http://gpu.invalid:11434/api/generate"
    for command in ("tune", "diagnose"):
        assert recorder.result[command].endswith(" --host http://gpu.invalid:11434")


def test_a_local_server_is_never_reached_through_a_proxy(proxy):
    with recording() as recorder:
        recorder.http.get("/api/tags")
    assert proxy.seen[0].path == "/api/tags"
