"""The user's model changes after the study."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.handover.invented import invent
from tests.handover.made import created
from tuner.commands.apply import users_library
from tuner.export.folder import write_folder
from tuner.export.handover import Handover
from tuner.export.model_source import model_source_of
from tuner.models.served import choose_served
from tuner.study.identity import Identity

KINDS = ["f16", "q8_0"]  # the user's own weights, and others


@pytest.fixture
def study_of(read, server):
    def study(model, winner):
        built = model.with_weights_of(replace(read("smol:q8_0"), tag=None))
        sources = {"f16": model_source_of(model), "q8_0": model_source_of(built)}
        return invent({"num_batch": 64, "quantization": winner}, sources, store=str(server.store))

    return study


@pytest.fixture
def refused(tune, server):
    def check(what):
        apply = "apply", "--name", "stale", "--host", server.host
        for command in (apply, ("export",), ("export", "--format", "python")):
            said = " ".join(tune(*command, status=1).stderr.split())
            assert f"{what} has changed since the study" in said and "command again" in said
        assert "stale" not in server.run("list")

    return check


@pytest.mark.parametrize("winner", KINDS)
@pytest.mark.parametrize("change", ["SYSTEM New", "PARAMETER top_k 3", "MESSAGE user Hi"])
def test_a_changed_model_is_not_reverted(read, server, study_of, refused, heard, winner, change):
    server.create("edited", "FROM smol:f16\nSYSTEM Old")
    study = study_of(read("edited"), winner)
    server.create("edited", f"FROM edited\n{change}")
    refused("edited:latest")
    write_folder(Handover.of(study), Path("out"), heard)
    assert "SYSTEM Old" in Path("out/Modelfile").read_text()


@pytest.mark.parametrize("winner", KINDS)
def test_an_edited_modelfile_is_not_reverted(tune, read, server, study_of, refused, winner):
    server.create("base", "FROM smol:f16")
    (file := Path("Modelfile")).write_text(text := "FROM base\nSYSTEM Old\nPARAMETER top_k 3\n")
    study_of(read("Modelfile"), winner)
    file.write_text(f"# Newer\n{text}")
    assert "# Newer" in tune("export").stdout
    for old, new in (("Old", "New"), ("PARAMETER top_k 3", ""), ("base", "smol:q8_0"), ("SY", "")):
        file.write_text(text.replace(old, new))
        refused("Modelfile")
    file.write_text(text)
    tune("export", "-o", file, "--force")
    tune("apply", "--name", f"taken-over-{winner}", "--host", server.host)
    server.create("base", "FROM smol:f16\nMESSAGE user Hi")
    refused("base:latest")


def test_weights_that_were_trained_again_are_not_reverted(read, study_of, refused):
    shutil.copyfile(read("smol:f16").weights.path, "a.gguf")
    Path("Modelfile").write_text("FROM ./a.gguf\n")
    study_of(read("Modelfile"), "f16")
    shutil.copyfile(read("smol:q8_0").weights.path, "a.gguf")
    refused("a.gguf")


def test_other_weights_in_the_models_place_are_no_change(tune, read, server, study_of):
    server.create("swapped", "FROM smol:f16\nSYSTEM Old")
    study_of(read("swapped"), "q8_0")
    for _ in range(2):
        tune("apply", "--name", "swapped", "--force", "--host", server.host)
    assert "SYSTEM Old" in tune("export").stdout
    assert read("swapped").header.quantization == "q8_0"


def test_a_variants_tag_that_has_changed_is_not_built_on(tune, read, server):
    server.create("variant", "FROM smol:q8_0")
    own = read("smol:f16")
    sources = {"f16": own, "q8_0": own.with_weights_of(read("variant"))}
    sources = {kind: model_source_of(model) for kind, model in sources.items()}
    invent({"quantization": "q8_0"}, sources, store=str(server.store))
    assert "FROM variant:latest\n" in tune("export").stdout
    server.create("variant", "FROM smol:f16\nSYSTEM Other")
    tune("export", "-o", "Modelfile")
    made = created(server, "Modelfile")
    assert made.header.quantization == "q8_0" and not made.of_kind("system")


def test_a_running_servers_model_is_checked_there(tune, server, refused, heard):
    server.create("remote", "FROM smol:f16\nSYSTEM Old")
    with users_library(server.host, heard) as library:
        source = model_source_of(choose_served(library, "remote", heard))
    identity = Identity(model="digest", host=f"http://{server.host}")
    invent({"num_batch": 64}, {"f16": source}, identity=identity)
    for _ in range(2):
        tune("apply", "--name", "remote", "--force")
    assert "FROM remote:latest-untuned\n" in tune("export").stdout
    server.create("remote", "FROM smol:f16\nSYSTEM New")
    refused("remote:latest")
