"""The exported Modelfile, given to real `ollama create`."""

import difflib
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.handover.invented import AWKWARD, invent
from tests.handover.made import contents, created
from tuner.export.folder import write_folder
from tuner.export.handover import Handover
from tuner.export.model_source import model_source_of
from tuner.export.shown import NO_STOP
from tuner.ollama.model import Layer

USERS_FILE = '''\
# My reviewer
from {source}

SYSTEM """
PARAMETER num_batch 1
"""
parameter num_batch 512
  PARAMETER temperature   0.2
# Changed my mind:
PARAMETER num_batch 256
LICENSE Mine'''
TUNED = {"num_batch": 64, "num_ctx": 1024}


@pytest.fixture
def exported(tune, server):
    """Checks that Ollama makes the model that was timed of the export, and gives its text."""

    def export(model, output="out/here/Modelfile", **fields):
        kind = model.header.quantization
        invent(TUNED | {"quantization": kind}, {kind: model_source_of(model)}, **fields)
        ended = tune("export", "-o", output, "--force")
        wanted = dict(contents(model)) | {"params": model.parameters | TUNED}
        assert dict(contents(created(server, output))) == wanted
        return Path(output).read_bytes().decode(), ended.stderr

    return export


def changed_lines(before, after):
    lines = difflib.ndiff(before.splitlines(), after.splitlines())
    return [line for line in lines if line[0] in "+-" and not line.startswith("+ # tune:")]


def write(text, path="mine/Modelfile"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(text.encode())
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_tuned_lines_of_the_users_file_change(read, exported, newline):
    own = USERS_FILE.format(source="smol:f16").replace("\n", newline)
    text, warnings = exported(read(write(own)), settings={"OLLAMA_NUM_PARALLEL": "2"})
    header, _, body = text.partition("# My reviewer")
    tuned = own.replace("parameter num_batch 512", "PARAMETER num_batch 64").replace("256", "64")
    assert "# My reviewer" + body == f"{tuned}{newline}PARAMETER num_ctx 1024{newline}"
    for fact in ("1.50 times", "Some CPU", "Ollama 0.24.0", "OLLAMA_NUM_PARALLEL=2"):
        assert fact in header
    assert text.count("\n") == text.count(newline) and warnings == ""


def test_tuning_an_export_again_replaces_its_header(read, exported):
    first, _ = exported(read(write(USERS_FILE.format(source="smol:f16"))))
    second, _ = exported(read("out/here/Modelfile"), "again/Modelfile")
    assert second == first


def test_a_comment_after_a_number_moves_to_its_own_line(read, exported):
    own = "FROM smol:f16\nPARAMETER top_k 5 # few\nPARAMETER num_batch 8 # small\n"
    text, _ = exported(read(write(own)))
    assert "# few\nPARAMETER top_k 5\n# small\nPARAMETER num_batch 64\n" in text


def test_a_variant_in_the_store_changes_only_the_from_line(read, exported):
    own = USERS_FILE.format(source="smol:f16")
    text, _ = exported(read(write(own)).with_weights_of(read("smol:q8_0")))
    assert changed_lines(own, text)[:2] == ["- from smol:f16", "+ FROM smol:q8_0"]
    assert "TEMPLATE" not in text


def test_built_weights_bring_along_what_the_parent_handed_down(read, exported):
    built = replace(read("smol:q8_0"), tag=None)
    text, _ = exported(read(write(USERS_FILE.format(source="smol:f16"))).with_weights_of(built))
    assert "# Changed my mind:" in text and "smol:f16\n" not in text
    assert "TEMPLATE" in text and "PARAMETER stop" in text


def test_paths_still_lead_to_the_users_files(read, exported, tune, server):
    Path("my weights").mkdir()
    shutil.copyfile(read("smol:q8_0").weights.path, "my weights/a.gguf")
    model = read(write('FROM "../my weights/a.gguf"\n'))
    assert 'FROM "../../my weights/a.gguf"\n' in exported(model)[0]
    assert f'FROM "{Path.cwd()}/my weights/a.gguf"\n' in tune("export").stdout
    tune("export", "-o", "mine/Modelfile.tuned")
    assert 'FROM "../my weights/a.gguf"\n' in Path("mine/Modelfile.tuned").read_text()

    Path("my weights/a.gguf").unlink()
    assert "FROM ./weights-" in exported(model)[0]


def test_a_folder_beside_the_export_is_not_taken_for_the_model(read, exported, server):
    server.run("cp", "smol:f16", "plain")
    Path("out/here/plain").mkdir(parents=True)
    assert "FROM plain:latest\n" in exported(read(write("FROM plain\n")))[0]


def test_awkward_text_and_names_stay_text(read, exported):
    model = read("smol:f16")
    system = Layer.holding("system", f'{AWKWARD}"\nPARAMETER top_k 1\n'.encode())
    model = replace(model, tag=None, layers=[*model.layers, system])
    _, warnings = exported(model, name=AWKWARD, source="x\nPARAMETER top_k 2")
    assert warnings == ""


def test_text_that_a_modelfile_cannot_hold_is_left_to_apply(read, tune, server, heard):
    model = read("smol:f16")
    layers = [*model.layers, Layer.holding("system", b'a """\nPARAMETER top_k 1\n')]
    study = invent(TUNED, {"f16": model_source_of(replace(model, tag=None, layers=layers))})
    said = " ".join(tune("export", "-o", "Modelfile", status=1).stderr.split())
    assert "SYSTEM exactly" in said and "tune apply" in said and not Path("Modelfile").exists()
    write_folder(Handover.of(study), Path("out"), heard)
    assert "tune apply" in Path("out/Modelfile").read_text()
    assert created(server, "out/Modelfile") is None


def test_a_model_without_stop_strings_gets_none_that_an_answer_holds(read, tune, server):
    model = read("smol:f16")
    layers = [layer for layer in model.layers if layer.kind != "params"]
    layers += [Layer.holding("params", b'{"mirostat": 2}')]
    invent(TUNED, {"f16": model_source_of(replace(model, tag=None, layers=layers))})
    assert "Warning" not in tune("export", "-o", "Modelfile").stderr
    assert "PARAMETER mirostat 2\n" in Path("Modelfile").read_text()
    assert created(server, "Modelfile").parameters == TUNED | {"stop": [NO_STOP]}


@pytest.mark.parametrize("named_by", ["another tag", "the user's file"])
def test_an_export_outlives_the_tag_that_held_its_weights(read, tune, server, thin_gguf, named_by):
    server.create("fleeting", f"FROM {thin_gguf('q4_K_M')}")
    theirs = read("fleeting")
    if named_by == "another tag":
        server.create("worded", "FROM smol:f16\nSYSTEM mine")
        model = read("worded").with_weights_of(theirs)
    else:
        model = read(write(f"FROM {theirs.weights.path}\n"))
    invent(TUNED | {"quantization": "q4_K_M"}, {"q4_K_M": model_source_of(model)})
    tune("export", "-o", "out/Modelfile")
    server.run("rm", "fleeting")
    assert not theirs.weights.path.exists()
    assert created(server, "out/Modelfile").header.quantization == "q4_K_M"
    server.run("rm", "made")


def test_a_draft_model_outlives_its_tag(tune):
    blob = Path("store/blobs", f"sha256-{'d' * 64}").absolute()
    blob.parent.mkdir(parents=True)
    invent({"draft_model": str(blob)})
    assert "draft model of this trial is gone" in tune("export", "--format", "env", status=1).stderr
    blob.write_bytes(b"weights")
    text = tune("export", "--format", "env").stdout
    blob.unlink()
    variables = dict(line.split("=") for line in text.splitlines())
    assert Path(variables["LLAMA_ARG_SPEC_DRAFT_MODEL"]).read_bytes() == b"weights"
    assert tune("export", "--format", "env").stdout == text


def test_spellings_that_ollama_would_refuse_are_read_and_exported_as_it_wants_them(read, exported):
    loose = "PARAMETER Num_Keep 1k\nPARAMETER use_mmap Off\nMESSAGE User Hi\nPARAMETER NUM_CTX 8k"
    clean = "PARAMETER num_keep 1024\nPARAMETER use_mmap false\nMESSAGE user Hi\n"
    model = read(write(f"FROM smol:f16\n{loose}"))
    assert model.digest == read(write(f"FROM smol:f16\n{clean}PARAMETER num_ctx 8192", "b")).digest
    assert clean in exported(model)[0]
