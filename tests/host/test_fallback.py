"""Where no private server can be set up, a study goes on through the user's running one."""

from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests import standin
from tests.faults.test_faults import deny
from tests.support import real
from tests.support.forked import Run
from tuner.core.deadline import Deadline
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess

pytestmark = pytest.mark.slow

GOING_ON = "Going on with your running server."
CALL = ["--prompt", real.PROMPT, "--answer-tokens", 40, "--json"]


@pytest.fixture
def running(tmp_path, monkeypatch):
    store = standin.stock(tmp_path / "store", "tiny:1b", "f16")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    Path("space.yaml").write_text("num_batch: [64]\nflash_attention: auto\n")

    @contextmanager
    def serve(machine="cpu", version=standin.LISTS):
        program = standin.install(tmp_path / "standin", machine, version, speed=100)
        with ServerProcess(LocalLauncher(program), store, tmp_path / "home", Deadline()) as server:
            server.start({})
            monkeypatch.setenv("OLLAMA_HOST", server.environment["OLLAMA_HOST"])
            yield server

    return serve


def tune(program, *more, prepare=None, **variables):
    return Run("--ollama", program, *CALL, *more, prepare=prepare, steady=True, **variables)


def said(run):
    return " ".join(run.said.split())


@pytest.mark.parametrize("obstacle", ["layout", "snap", "links"])
@pytest.mark.rotated
def test_it_says_why_and_searches_what_requests_can_set(running, obstacle, tmp_path):
    with running() as server:
        program, options = server.program, {}
        if obstacle == "layout":
            (other := tmp_path / "other" / "index").mkdir(parents=True)
            why, options = "neither a file nor a model", {"OLLAMA_MODELS": str(other.parent)}
        elif obstacle == "snap":
            (wrapper := tmp_path / "snap").write_text(f"#!/bin/sh\ntouch {tmp_path}/started\n")
            wrapper.chmod(0o755)
            (program := tmp_path / "ollama").symlink_to(wrapper)
            why = "The snap's Ollama"
        else:
            why, options = "No link", {"prepare": partial(deny, "symlink_to", "hardlink_to")}
        before = real.snapshot(server.store)
        run = tune(program, "--model", "tiny:1b", "--space", "space.yaml", **options).ended()
        assert (real.snapshot(server.store), server.client.loaded()) == (before, [])
    assert why in said(run).partition(GOING_ON)[0] != said(run)
    assert [trial["config"]["num_batch"] for trial in run.result["trials"]] == [None, 64]
    assert "OLLAMA_FLASH_ATTENTION" in run.result["caveats"][0]
    assert not (tmp_path / "started").exists()


def test_a_model_that_neither_has_is_refused_as_before(running):
    with running() as server:
        run = tune(server.program, "--model", "tinny:1b").ended(2)
    assert "Did you mean tiny:1b?" in run.said
    assert GOING_ON not in run.said


@pytest.fixture
def two_runners(tmp_path):
    store = standin.stock(tmp_path / "store", "llama3.1:8b", "mxfp8", called="parts:mlx")
    standin.stock(store, "llama3.1:8b", "q4_K_M", called="parts:gguf")
    standin.combine(store, "both", mlx="parts:mlx", llamacpp="parts:gguf")


@pytest.mark.rotated
def test_on_a_mac_mlx_is_measured_and_only_its_runner_is_searched(running, two_runners):
    with running("apple") as server:
        run = tune(server.program, "--model", "both", "--max-drift", "off").ended()
        assert server.client.loaded() == []
        (gguf,) = [row["digest"] for row in server.client.models() if row["name"] == "parts:gguf"]
    result = run.result
    assert (
        f"both:latest runs on MLX, which the tuner can't set up on a private server. {GOING_ON}"
        in said(run)
    )
    assert "MLX takes no load options" in said(run)
    changed = [{k: v for k, v in trial["config"].items() if v} for trial in result["trials"]]
    assert changed == [{"quantization": "mxfp8"}, {"quantization": "mxfp8", "runner": "llamacpp"}]
    assert (result["verdict"], result["winner"]["trial"]) == ("faster", 1)
    assert f"FROM sha256-{gguf}\n" in Path(result["out"], "Modelfile").read_text()


@pytest.mark.rotated
def test_another_runner_is_guarded_like_other_weights(running, two_runners):
    with running("apple") as server:
        result = tune(server.program, "--model", "both").ended().result
    assert (result["verdict"], result["trials"][1]["outcome"]) == ("no-gain", "drifted")


def test_elsewhere_the_same_name_means_its_gguf_model_on_a_private_server(running, two_runners):
    with running("24gb") as server:
        run = tune(server.program, "--model", "both", "--space", "space.yaml").ended()
    assert GOING_ON not in run.said
    assert run.result["baseline"]["config"]["quantization"] == "q4_K_M"


def test_without_a_running_server_mlx_gets_its_reason_and_the_fix(two_runners, tmp_path):
    program = standin.install(tmp_path / "standin", "apple", standin.LISTS)
    run = tune(program, "--model", "both", OLLAMA_MODELS=str(tmp_path / "store")).ended(1)
    assert "runs on MLX" in run.said and "Start your server" in run.said


def test_a_server_that_may_use_other_cards_than_the_allotted_is_only_suggested(running, tmp_path):
    with running() as server:
        places = {"OLLAMA_MODELS": str(tmp_path / "none"), "CUDA_VISIBLE_DEVICES": "2"}
        run = tune(server.program, "--model", "tiny:1b", **places).ended(1)
    assert "add --host http://127.0.0.1" in run.said
