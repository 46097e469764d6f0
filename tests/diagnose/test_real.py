"""Faults planted on real Ollama, and healthy servers of three releases."""

import os
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.diagnose.tools import diagnose_json
from tests.support import real
from tuner.core.deadline import Deadline
from tuner.hardware import gpu
from tuner.ollama.server import Server

CALL = ("--prompt", real.PROMPT, "--answer-tokens", 8)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """These builds use none, which on a machine that has one would rightly be a finding."""
    monkeypatch.setattr(gpu, "visible_gpus", lambda setting=None: [])


@pytest.fixture
def serving(store, tmp_path, monkeypatch, tools):
    """`launcher` is shell text that goes before `ollama serve`."""

    @contextmanager
    def serve(launcher="exec", version=None, redirect=""):
        program = tools.script("launch", f'{launcher} "{real.program(version)}" serve {redirect}')
        with Server(program, store, tmp_path / "home", Deadline()) as server:
            server.start({})
            users = real.UsersServer(server)
            monkeypatch.setenv("OLLAMA_HOST", users.host)
            with users.http:
                yield users

    return serve


def diagnose(*arguments):
    result = diagnose_json(*arguments)
    return result, {f["cause"]: f for f in result["findings"] if f["fault"]}


def load(server, **options):
    options |= {"num_predict": 1}
    server.post("/api/generate", model="smol:f16", prompt="Hi", stream=False, options=options)


@pytest.mark.parametrize("version", real.RELEASES)
def test_a_healthy_server_is_told_so_and_a_cut_prompt_is_found(serving, store, tmp_path, version):
    before = real.snapshot(store)
    with serving(version=version) as server:
        first = server.server.processes()[0]
        result, faults = diagnose(*CALL)
        assert result["healthy"], faults
        assert all(result["seconds"][part] > 0 for part in ("load", "prompt", "answer"))
        assert result["estimated_limit_seconds"]["answer"] > 0
        assert result["tokens"]["prompt_read"] > 100
        assert result["command"].startswith("tune --model smol:f16 --prompt")
        assert not any("log" in gap for gap in result["unseen"])
        log = server.server.home / "server.log"
        assert diagnose("--log", log)[0]["healthy"]

        result, faults = diagnose(*CALL, "--client-option", "num_ctx=64")
        assert list(faults) == ["prompt-truncated"]
        assert "num_ctx=64" not in result["command"]
        assert list(diagnose("--log", log)[1]) == ["prompt-truncated"]
        assert first.is_running()
    assert real.snapshot(store) == before


@pytest.mark.parametrize("redirect", ["", ">/dev/null 2>&1"], ids=["with a log", "without"])
def test_mistakes_in_the_environment(serving, monkeypatch, redirect):
    wrong = "OLLAMA_NUM_CTX=8192 OLLAMA_KV_CACHE_TYPE=q8_0 OLLAMA_KEEP_ALIVE=0"
    with serving(f"{wrong} exec", redirect=redirect):
        monkeypatch.setenv("OLLAMA_NUM_PARALLEL", "2")
        result, faults = diagnose(*CALL)
    # With no log, only the runner shows the cache's type, and it is gone at once here.
    # llama-server heeds it.
    logged = [] if redirect or real.runs_llama_server() else ["setting-ignored"]
    assert faults.keys() == {"unknown-variable", "reloading", "variable-not-applied", *logged}
    assert "OLLAMA_CONTEXT_LENGTH=8192 ollama serve" in faults["unknown-variable"]["fix"]
    assert any("server's log" in gap for gap in result["unseen"]) == bool(redirect)


def test_slots_that_hoard_memory(serving):
    with serving("OLLAMA_NUM_PARALLEL=40 OLLAMA_CONTEXT_LENGTH=8192 exec"):
        _, faults = diagnose(*CALL)
    assert "OLLAMA_NUM_PARALLEL=1 ollama serve" in faults["context-oversized"]["fix"]


def test_clients_that_disagree_are_found_without_one_more_reload(serving):
    with serving() as server:
        for context in (512, 1024, 512, 1024):
            load(server, num_ctx=context)
        loads = len(server.server.history().loads)
        screen = real.cli("diagnose", "--answer-tokens", 4).stdout
        assert len(server.server.history().loads) == loads
    assert "reloading" in screen
    assert "num_ctx 512 or 1024" in " ".join(screen.split())


def test_a_server_that_is_hopelessly_slow_is_diagnosed_from_a_few_tokens(serving):
    one = min(os.sched_getaffinity(0))
    with serving(f"exec taskset -c {one}"):
        result, faults = diagnose(
            *("--prompt", real.PROMPT * 20, "--client-option", "num_thread=6", "--timeout", "8s")
        )
    assert next(iter(faults)) == "too-many-threads"
    assert "num_thread 1" in faults["too-many-threads"]["fix"]
    assert result["estimated"] == ["answer", "prompt"] or result["unfinished"]


def test_a_call_that_waits_behind_another(serving):
    with serving() as server:
        busy, leave = threading.Event(), threading.Event()

        def hog():
            body = real.long_call("smol:f16", 4000)
            with (
                suppress(httpx.HTTPError),
                server.http.stream("POST", "/api/generate", json=body) as r,
            ):
                for _ in r.iter_lines():
                    busy.set()
                    if leave.is_set():
                        return

        other = threading.Thread(target=hog)
        other.start()
        assert busy.wait(120)
        try:
            result, faults = diagnose(*CALL, "--timeout", "6s")
        finally:
            leave.set()
            other.join()
    assert list(faults) == ["queued"]
    assert result["seconds"]["queue"] > 1


def test_with_no_server_a_private_one_runs_with_the_users_settings(store, ollama, monkeypatch):
    monkeypatch.setenv("OLLAMA_FLASH_ATTENTION", "off")
    monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", "64")
    result, faults = diagnose(*CALL, "--ollama", ollama)
    assert result["subject"].startswith("a private Ollama")
    assert list(faults) == ["prompt-truncated", "setting-ignored"]


def test_a_named_host_that_is_down_is_an_error():
    ended = real.cli("diagnose", "--host", os.environ["OLLAMA_HOST"], status=1)
    assert "Can't connect" in ended.stderr
