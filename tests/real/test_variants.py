import json
import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import real
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, NoPrivateServer, TunerError
from tuner.core.progress import Progress
from tuner.models import demo_model
from tuner.models.builder import ModelBuilder
from tuner.models.resolve import resolve_model
from tuner.models.stored_variants import StoredVariants
from tuner.ollama import conda
from tuner.ollama.capabilities import buildable_types
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.model import Layer, Name
from tuner.ollama.store import Store


class Screen(Progress):
    def __init__(self):
        self.lines, self.answer = [], False

    def note(self, text):
        self.lines.append(text)

    def ask(self, question):
        return self.answer


@pytest.fixture
def builder(ollama, tmp_path):
    return ModelBuilder(LocalLauncher(ollama), tmp_path, Screen(), Deadline())


@pytest.fixture
def smol(models, builder):
    f16 = Store(models).find("smol:f16")
    variants = StoredVariants(f16, Store(models), builder, buildable_types(real.PACKAGED))
    return {kind: variants.get(kind) for kind in ("f16", "q8_0", "q4_K_M")}


def variants_in(stock, name, builder):
    for label, model in stock.items():
        Store(Path("store")).link(Name.parse(label), model)
    store = Store(Path("store"), users=True)
    return StoredVariants(store.find(name), store, builder, buildable_types(real.PACKAGED))


def with_weights(model, path):
    return replace(model, layers=[Layer.of_file("model", path), *model.layers[1:]])


def fine_tuned(model):
    """Another training run changes the normalisation weights, among all others."""
    data = bytearray(model.weights.path.read_bytes())
    original = Path("original.gguf")
    original.write_bytes(data)
    for place in range(len(data) // 10, len(data), 1024):
        data[place] ^= 1
    Path("other.gguf").write_bytes(data)
    return with_weights(model, Path("other.gguf"))


def test_other_tags_of_the_model_are_variants_and_keep_the_users_own_layers(smol, builder):
    extras = [Layer.holding("system", b"Be brief."), Layer.holding("adapter", b"an adapter")]
    own = replace(smol["q4_K_M"], layers=smol["q4_K_M"].layers + extras)
    variants = variants_in({"m:1b": own, "m:1b-q8_0": smol["q8_0"]}, "m:1b", builder)
    assert variants.common() == ["q8_0", "q4_K_M"]
    assert [name for name, _ in variants.most_precise_first()] == ["q8_0", "q4_K_M"]
    variant = variants.get("q8_0")
    assert variant.weights.digest == smol["q8_0"].weights.digest
    assert [layer.text() for layer in variant.of_kind("system", "adapter")] == [
        "Be brief.",
        "an adapter",
    ]


def test_another_fine_tune_is_no_variant_whatever_it_is_called(smol, builder):
    stock = {"m:1b": smol["q4_K_M"], "m:1b-q8_0": fine_tuned(smol["q8_0"])}
    variants = variants_in(stock, "m:1b", builder)
    assert variants.common() == ["q4_K_M"]
    for choice in ("m:1b-q8_0", "other.gguf"):
        with pytest.raises(BadInput, match="another fine-tune"):
            variants.admit(choice)
    variants.admit("original.gguf")
    assert variants.get("original.gguf").header.quantization == "q8_0"
    with pytest.raises(BadInput, match="No q8_0 variant"):
        variants.admit("q8_0")


def test_a_model_can_be_a_modelfile_a_gguf_file_or_a_folder_of_links(
    smol, models, builder, thin_weights
):
    shutil.copyfile(smol["q8_0"].weights.path, "my weights.gguf")
    Path("Modelfile").write_text('FROM "./my weights.gguf"\nPARAMETER num_ctx 999\n')
    Path("snapshot").mkdir()
    for file in thin_weights.iterdir():
        Path("snapshot", file.name).symlink_to(file)
    sources = ("my weights.gguf", "Modelfile")
    file, modelfile = (resolve_model(s, Store(models), builder) for s in sources)
    assert file.weights.digest == modelfile.weights.digest == smol["q8_0"].weights.digest
    assert modelfile.parameters["num_ctx"] == 999
    try:
        folder = resolve_model("snapshot", Store(models), builder)
    except NoPrivateServer as refusal:  # the newest Ollama keeps safetensors as they are
        assert real.runs_llama_server() and "runs on MLX" in str(refusal)
    else:
        assert folder.header.fingerprint == smol["f16"].header.fingerprint


def test_the_starter_model_is_gguf_on_every_release(ollama, thin_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(demo_model, "download", lambda _, to, __: shutil.copytree(thin_weights, to))
    monkeypatch.setattr(conda, "converter", lambda _: real.program(real.PACKAGED))
    builder = ModelBuilder(LocalLauncher(ollama), tmp_path, Screen(), Deadline())
    assert demo_model.get_demo_model(builder).header.quantization == "f16"
    assert len(list(builder.store.root.glob("blobs/*"))) < 10


def test_a_build_is_kept_and_needs_room(smol, builder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    variants = variants_in({"m": smol["f16"]}, "m", builder)
    assert variants.get("q8_0").weights.digest == smol["q8_0"].weights.digest
    with pytest.raises(TunerError, match=r"Building q4_K_S needs .* 1 MB is free"):
        variants.get("q4_K_S")


@contextmanager
def registry(model, tag):
    """Serves one model. Like a real registry, it sends blob downloads on to another address."""
    store, name, requested = Store(Path("registry").absolute()), Name.parse(f"m:{tag}"), []
    store.link(name, model)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, item = self.path.split("/")[-2:]
            requested.append(item)
            path = (
                store.manifest(replace(name, tag=item)) if kind == "manifests" else store.blob(item)
            )
            if kind == "blobs" and self.command == "GET" and path.exists():
                self.send_response(307)
                self.send_header("Location", f"http://localhost:{server.server_port}/files/{item}")
                self.end_headers()
                return
            data = path.read_bytes() if path.exists() else json.dumps({"errors": []}).encode()
            if span := self.headers.get("Range"):
                first, last = span.removeprefix("bytes=").split("-")
                data = data[int(first) : int(last) + 1]
            self.send_response(200 if path.exists() else 404)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", requested
        finally:
            server.shutdown()


@pytest.mark.parametrize(("pull", "answer"), [(True, False), (None, True)])
def test_a_registrys_tag_is_offered_and_pulled_only_on_request(
    smol, ollama, tmp_path, monkeypatch, pull, answer
):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "cache"))
    builder = ModelBuilder(LocalLauncher(ollama), tmp_path, screen := Screen(), Deadline())
    with registry(smol["q8_0"], "1b-instruct-q8_0") as (host, requested):
        name = f"{host}/library/m:1b"
        variants = variants_in({name: smol["q4_K_M"]}, name, builder)
        before = real.snapshot(Path("store"))
        variants.offer_pulls(["q8_0"], False)
        assert requested == []
        variants.offer_pulls(["q8_0"], None)
        assert f"1b-instruct-q8_0 ({smol['q8_0'].weights.size / 1e6:.0f} MB)" in screen.lines[-1]
        assert smol["q8_0"].weights.digest not in requested
        screen.answer = answer
        variants.offer_pulls(["q8_0"], pull)
    assert variants.get("q8_0").weights.digest == smol["q8_0"].weights.digest
    assert real.snapshot(Path("store")) == before
