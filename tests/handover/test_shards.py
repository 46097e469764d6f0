"""Weights that are split into several files."""

from pathlib import Path

import gguf
import pytest

from tests.handover.invented import invent
from tests.handover.made import created
from tests.handover.relay import relay_to
from tests.support import real
from tuner.core.errors import BadInput
from tuner.export.model_source import model_source_of
from tuner.models.builder import ModelBuilder
from tuner.ollama.gguf import read_header
from tuner.ollama.model import Layer, Model


@pytest.fixture
def shards(thin_gguf):
    reader = gguf.GGUFReader(thin_gguf())
    half = len(reader.tensors) // 2 + 1
    writer = gguf.GGUFWriter(Path("big.gguf"), "llama", split_max_tensors=half)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    Path("Modelfile").write_text("FROM ./big-*.gguf\nPARAMETER num_ctx 8192\n")
    return sorted(Path().glob("big-*.gguf"))


def test_a_pattern_is_read_by_a_release_that_runs_shards(tune, read, server, shards, thin_gguf):
    if not real.runs_llama_server():
        with pytest.raises(BadInput, match="llama-gguf-split --merge"):
            read("Modelfile")
        return
    model, shapes = read("Modelfile"), read_header(thin_gguf()).shapes
    assert model.header.shapes == read(str(shards[1])).header.shapes == shapes
    invent({"num_batch": 64}, {"f16": model_source_of(model)})
    tune("export", "-o", "out/Modelfile")
    assert created(server, "out/Modelfile").header.shapes == shapes
    tune("apply", "--name", "joined", "--host", server.host)
    call = {"prompt": "Hi", "stream": False, "keep_alive": 0, "options": {"num_predict": 2}}
    assert server.post("/api/generate", model="joined", **call)["done"]


def test_shards_that_are_stored_apart_stay_one_model(tune, read, server, shards, monkeypatch):
    """The newest releases store a layer for each, and want their numbers in the names."""

    def imported(builder, files):
        layers = [Layer.of_file("model", path) for _, path in files]
        return Model("big", {"requires": "0.35.0"}, layers)

    def create(body, send):
        sent.update(body["files"])
        return 500, {"error": "not now"}

    monkeypatch.setattr(ModelBuilder, "imported", imported)
    model, other, sent = read("Modelfile"), read("smol:q8_0"), {}
    assert model.header.shapes == other.header.shapes
    assert model.with_weights_of(other).of_kind("model") == [other.weights]
    invent({"num_batch": 64}, {"f16": model_source_of(model)})
    tune("export", "-o", "out/Modelfile")
    assert "".join(f"FROM ../{path}\n" for path in shards) in Path("out/Modelfile").read_text()
    with relay_to(server) as relay:
        layers = model.of_kind("model")
        relay.routes |= {f"/api/blobs/{layer.digest}": lambda *_: (200, None) for layer in layers}
        relay.routes["/api/create"] = create
        tune("apply", "--name", "apart", "--host", relay.host, status=1)
    stem = f"weights-{model.weights.short_digest}"
    assert sent == {f"{stem}-0000{n + 1}-of-00002.gguf": layers[n].digest for n in range(2)}
