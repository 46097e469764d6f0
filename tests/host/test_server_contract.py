"""What callers may expect of a `Server`, whether it is local, started by a command, or remote."""

import os
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import real
from tuner.commands.steps.choose_server import running_ollama
from tuner.commands.steps.server_setup import private_ollama
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.core.outcome import Status, TrialFailed
from tuner.core.progress import Progress
from tuner.ollama.errors import Busy, TimedOut
from tuner.workload.reading import load_workload

MODEL = "smol:f16"


@pytest.fixture(params=["local", "command", "remote"])
def kind(request):
    return request.param


@pytest.fixture
def setup(kind, ollama, store, tmp_path):
    inputs = MODEL, load_workload("Hi", [], {"top_k": 7}, None, 8), Progress(), Deadline()
    before = real.snapshot(store)
    with ExitStack() as stack:
        if kind == "local":
            opened = private_ollama(ollama, *inputs)
        elif kind == "command":
            command = f"exec {shlex.quote(str(ollama))} serve"
            opened = private_ollama(None, *inputs, serve_command=command)
        else:
            users = stack.enter_context(real.users_server(store, tmp_path / "home"))
            opened = running_ollama(users.host, *inputs)
        yield stack.enter_context(opened)
    assert real.snapshot(store) == before


@pytest.fixture
def server(setup):
    return setup.server


def config_of(server, **changes):
    return server.own_config(["num_ctx", "flash_attention"]) | changes


def test_a_load_is_read_back_and_serves_the_users_call(server):
    assert server.version == real.release()
    config = config_of(server, num_ctx=1024)
    with server.load(config) as loaded:
        assert (loaded.config, loaded.effective["num_ctx"]) == (config, 1024)
        assert loaded.name == server.offer(server.variants.model)
        body = server.request(loaded, "Hi", num_predict=4)
        assert body["options"].items() >= {"num_ctx": 1024, "top_k": 7, "num_predict": 4}.items()
        assert body["truncate"] is False
        assert server.client.generate(body, 60).timing.answer_tokens in range(1, 5)


def test_a_load_is_kept_only_when_that_is_asked_for(server):
    config = config_of(server)
    with server.load(config) as first:
        assert server.loaded is first
    with server.load(config, fresh=False) as kept:
        assert kept is first
    with server.load(config) as second:
        assert second is not first
    with server.load(config_of(server, num_ctx=512), fresh=False) as other:
        assert other.effective["num_ctx"] == 512


def test_a_timeout_releases_the_server_and_a_refusal_does_not(server):
    config = config_of(server)
    with pytest.raises(TrialFailed), server.load(config):
        raise Busy("refused")
    assert server.loaded is not None
    with pytest.raises(TrialFailed, match="late"), server.load(config):
        raise TimedOut("late")
    assert server.loaded is None
    if server.traits.is_shared:
        assert server.client.version() == server.version
    else:
        assert server.processes() == []
    with server.load(config, fresh=False) as loaded:
        assert loaded.config == config


def test_it_can_do_what_its_traits_say_and_no_more(server, kind):
    traits = server.traits
    private = kind != "remote"
    assert {traits.can_restart, traits.can_build_weights, traits.can_fill_context} == {private}
    assert traits.is_shared is not private

    restarted = server.load(config_of(server, flash_attention=False))
    if traits.can_restart:
        with restarted as loaded:
            assert loaded.effective["flash_attention"] is False
            assert loaded.restart_seconds > 0
    else:
        with pytest.raises(TrialFailed, match="can't be changed") as raised, restarted:
            pass
        assert raised.value.status is Status.UNAVAILABLE

    assert ("q8_0" in server.variants.common()) == traits.can_build_weights
    if not traits.can_build_weights:
        with pytest.raises(BadInput, match="creates nothing"):
            server.variants.admit("q8_0")


def test_a_study_notes_the_program_and_store_as_stored_studies_have_them(setup, kind, ollama):
    if kind == "remote":
        assert (setup.program, setup.store, setup.server.installation) == (".", ".", None)
        return
    assert setup.store == os.environ["OLLAMA_MODELS"]
    if kind == "local":
        assert setup.program == str(ollama)
    else:
        assert Path(setup.program).match("commands/*.serve-command")
