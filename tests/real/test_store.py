"""Both layouts of the store, alone and mixed. The Ollama under test says what each name means."""

import hashlib
import json

import pytest

from tests import standin
from tests.support import real
from tuner.commands.steps.server_setup import private_ollama
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.models.builder import ModelBuilder
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.model import Layer, Model, Name
from tuner.ollama.store import LIST_TYPE, MANIFEST_TYPE, Store
from tuner.workload.reading import load_workload


def as_blob(store, manifest):
    data = json.dumps(manifest).encode()
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    store.blob(digest).write_bytes(data)
    return digest


def name_anew(store, name, manifest):
    entry = store.root / "manifests-v2/ollama.com/library" / name / "latest"
    entry.parent.mkdir(parents=True)
    entry.symlink_to(f"../../../../blobs/{store.blob(as_blob(store, manifest)).name}")


def stock(store, thin_gguf):
    """`older` and `newer` are each in one layout. `mixed` and `listed` are f16 in the older one."""
    manifests = {}
    for name, kind in (("older", None), ("mixed", None), ("listed", None), ("spare", "q8_0")):
        weights = Layer.of_file("model", thin_gguf(kind))
        store.link(Name.parse(name), Model("", {"model_format": "gguf"}, [weights]))
        manifests[kind] = json.loads(store.manifest(Name.parse(name)).read_text())
    store.remove(Name.parse("spare"))
    name_anew(store, "newer", manifests["q8_0"])
    name_anew(store, "mixed", manifests["q8_0"])
    children = [
        {"mediaType": MANIFEST_TYPE, "runner": runner, "format": "gguf"}
        | {"digest": as_blob(store, manifests[kind] | {"runner": runner})}
        for runner, kind in (("ggml", None), ("llamacpp", "q8_0"))
    ]
    name_anew(store, "listed", {"schemaVersion": 2, "mediaType": LIST_TYPE, "manifests": children})
    return store


@pytest.fixture
def mixed(thin_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return stock(Store(tmp_path / "store"), thin_gguf)


def opened(ollama, name):
    workload = load_workload("Hi", [], {}, None, 8)
    return private_ollama(ollama, name, workload, Progress(), Deadline())


def test_each_name_means_the_weights_that_this_ollama_would_run(mixed, ollama, tmp_path):
    with real.users_server(mixed.root, tmp_path / "home") as server:
        names = ("older", "newer", "mixed", "listed")
        shown = {name: server.http.post("/api/show", json={"model": name}).json() for name in names}
    before = real.snapshot(mixed.root)
    for name, answer in shown.items():
        if "error" in answer:
            with pytest.raises(BadInput, match="If a newer Ollama made it"), opened(ollama, name):
                pass
            continue
        with opened(ollama, name) as setup:
            variants, children = setup.server.variants, answer.get("manifests", [])
            assert variants.model.weights.digest[7:] in answer["modelfile"]
            assert list(variants.runners) == [
                c["runner"] for c in children if not c.get("selected")
            ]
            for runner, model in variants.runners.items():
                config = setup.server.own_config(["runner"]) | {"runner": runner}
                with setup.server.load(config):
                    assert setup.server.history().last_load.weights == model.weights.digest
                assert model.header.quantization == "f16" != variants.own
    assert real.snapshot(mixed.root) == before


def test_a_pulled_list_is_the_model_that_it_was_made_of(
    stocked_store, ollama, tmp_path, monkeypatch
):
    """An older Ollama runs its downgrade entry, and a newer one its child."""
    store = standin.as_pulled(real.copy_store(stocked_store, tmp_path / "store"), "smol:f16")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    before = real.snapshot(store)
    with opened(ollama, "smol:f16") as setup:
        assert setup.server.variants.model.digest == Store(stocked_store).find("smol:f16").digest
        with setup.server.load(setup.server.own_config(["quantization"])) as loaded:
            assert loaded.model.tag == "smol:f16"
    assert real.snapshot(store) == before


def test_without_a_server_the_newer_layout_comes_first(mixed):
    kinds = {
        name.model: [m.header.quantization for m in mixed.meanings(name)] for name in mixed.names()
    }
    assert kinds == {
        "older": ["f16"],
        "newer": ["q8_0"],
        "mixed": ["q8_0", "f16"],
        "listed": ["q8_0", "f16"],
    }
    assert real.cli_json("plan", "--model", "listed", "--gpus", "H100")["quantization"] == "q8_0"


def test_tidying_the_cache_keeps_all_that_a_name_leads_to(ollama, thin_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    builder = ModelBuilder(LocalLauncher(ollama), tmp_path, Progress(), Deadline())
    store = stock(builder.store, thin_gguf)
    needed = set(store.root.glob("blobs/*"))
    store.blob("sha256:" + "0" * 64).write_text("left by a tuner that was killed")
    builder._sweep()
    assert set(store.root.glob("blobs/*")) == needed
