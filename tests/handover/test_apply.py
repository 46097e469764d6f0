import json
from dataclasses import replace
from pathlib import Path

import pytest

from tests.handover.invented import AWKWARD, invent
from tests.handover.made import contents
from tests.support import real
from tuner.export.model_source import model_source_of
from tuner.ollama.model import Layer
from tuner.ollama.store import Store

CHANGES = {"num_batch": 64, "flash_attention": False}


@pytest.fixture
def host(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.host)


def test_it_creates_the_winner_and_prints_what_remains(tune, read, host):
    model = read("smol:f16")
    invent(CHANGES, {"f16": model_source_of(model)})
    ended = tune("apply", "--name", "fast")
    wanted = dict(contents(model)) | {"params": model.parameters | {"num_batch": 64}}
    assert dict(contents(read("fast"))) == wanted
    for words in ("OLLAMA_FLASH_ATTENTION=0 ollama serve", "every model", "ollama rm fast"):
        assert words in ended.stdout
    assert "Warning" not in ended.stderr


def test_it_replaces_a_model_only_with_force(tune, read, server, host):
    server.create("Taken", "FROM smol:f16\nSYSTEM mine")
    invent(CHANGES, {"f16": model_source_of(read("smol:f16"))})
    server.settle()
    before = real.snapshot(server.store)
    assert "--force" in tune("apply", "--name", "taken:LATEST", status=2).stderr
    assert real.snapshot(server.store) == before
    assert json.loads(tune("apply", "--name", "taken", "--force", "--json").stdout)["replaced"]
    assert read("taken").of_kind("system") == []


def test_the_model_that_was_tuned_is_kept_when_it_is_replaced(tune, read, server, host):
    server.create("app", "FROM smol:f16\nLICENSE Mine")
    original = read("app")
    invent(CHANGES, {"f16": model_source_of(original)})
    said = tune("apply", "--name", "app", "--force").stdout
    assert "ollama cp app:latest-untuned app" in said
    assert read("app:latest-untuned").digest == original.digest
    assert read("app").parameters["num_batch"] == 64 and len(read("app").of_kind("license")) == 1
    assert "is taken" in tune("apply", "--name", "app", "--force", status=2).stderr


@pytest.mark.parametrize("version", [None, real.RELEASES[0]])
def test_a_server_without_the_model_is_sent_it_exactly(tune, read, version, tmp_path):
    """With text that no Modelfile can hold, and no stop strings."""
    model = read("smol:q8_0")
    system = Layer.holding("system", f'{AWKWARD}\u00a0"""\nPARAMETER top_k 1\n'.encode())
    messages = Layer.holding("messages", b'[{"role": "user", "content": "Hello"}]')
    layers = [*(layer for layer in model.layers if layer.kind != "params"), system, messages]
    model = replace(model, layers=layers)
    invent(CHANGES | {"quantization": "q8_0"}, {"q8_0": model_source_of(model)})
    with real.users_server(tmp_path / "empty", tmp_path / "home", version=version) as other:
        assert "Warning" not in tune("apply", "--name", "fast", "--host", other.host).stderr
    made = Store(other.store).find("fast")
    assert dict(contents(made)) == dict(contents(model)) | {"params": {"num_batch": 64, "stop": []}}


def test_a_tag_that_now_has_other_weights_is_not_built_on(tune, read, server, host):
    server.create("shifting", "FROM smol:f16")
    invent(CHANGES, {"f16": model_source_of(read("shifting"))})
    server.create("shifting", "FROM smol:q8_0")
    tune("apply", "--name", "steady")
    assert read("steady").weights.digest == read("smol:f16").weights.digest


def test_what_the_parent_gained_since_the_study_is_reported(tune, read, server, host):
    server.create("growing", "FROM smol:f16")
    Path("Modelfile").write_text("FROM growing\nSYSTEM Review.\nPARAMETER temperature 0.7\n")
    invent(CHANGES, {"f16": model_source_of(read("Modelfile"))})
    server.create("growing", "FROM smol:f16\nPARAMETER num_thread 1")
    said = tune("apply", "--name", "grown").stderr
    assert said.count("Warning") == 1 and "num_thread is 1, and was timed at default" in said


def test_bad_input_and_a_missing_server_are_explained(tune):
    invent(CHANGES)
    assert "is no model name" in tune("apply", "--name", "a b;c", status=2).stderr
    assert "server is running" in tune("apply", "--name", "fast", status=1).stderr
