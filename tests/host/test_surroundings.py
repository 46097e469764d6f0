"""What a server finds in its home folder, which a private one doesn't share."""

import os
from pathlib import Path

import pytest

from tests import standin
from tests.support import real
from tuner.commands.options import parse_options
from tuner.commands.steps.identify_study import identity_of
from tuner.commands.steps.server_setup import private_ollama
from tuner.core.deadline import Deadline
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.ollama import installation
from tuner.ollama.service import Service
from tuner.ollama.service_kind import Kind
from tuner.storage.schema import dump
from tuner.system.cache import cache_dir
from tuner.workload.reading import load_workload

pytestmark = pytest.mark.slow


@pytest.fixture
def service(tmp_path, monkeypatch):
    """The home folder of a service that runs as another account."""
    home = tmp_path / "service"
    standin.stock(home / ".ollama" / "models", "tiny:1b", "f16")
    (home / ".config" / "llama.cpp").mkdir(parents=True)
    (tmp_path / "account").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "account"))
    for name in ("OLLAMA_MODELS", "CUDA_CACHE_PATH"):
        monkeypatch.delenv(name, raising=False)
    unit = Service(Kind.SYSTEMD, "the service", {"CUDA_CACHE_DISABLE": "1"}, home=home)
    monkeypatch.setattr(installation, "systemd_unit", lambda: unit)
    return home


def opened(version=standin.NEW):
    program = standin.install(Path("standin").absolute(), "8gb", version, speed=100)
    workload = load_workload("Hi", [], {}, None, 8)
    return private_ollama(program, "tiny:1b", workload, Progress(), Deadline())


def identity(version=standin.NEW):
    with opened(version) as setup:
        return dump(identity_of(parse_options(), setup, []))


def test_the_baseline_has_the_settings_of_the_services_config_ini(service):
    file = service / ".config/llama.cpp/config.ini"
    file.write_text("[*]\nfit-target = 7000\n")
    with opened() as setup:
        own = setup.server.own_config(["num_gpu"])
        with setup.server.load(own) as loaded:
            assert loaded.effective["num_gpu"] < loaded.model.header.layers
        file.write_text("[*]\nfit-target = 100\n")
        with pytest.raises(TunerError, match="changed during this run"), setup.server.load(own):
            pass


def test_each_config_ini_has_a_study_of_its_own_where_it_is_read(service):
    without, older = identity(), identity(standin.OLD)
    assert "config.ini" not in str(without)
    file = service / ".config/llama.cpp/config.ini"
    file.write_text("[*]\nfit-target = 100\n")
    first = identity()
    file.write_text("[*]\nfit-target = 200\n")
    assert without != first != identity() != without
    assert identity(standin.OLD) == older


def kernels():
    with opened() as setup:
        variables = setup.server.process.environment
    assert "CUDA_CACHE_DISABLE" not in variables
    return Path(variables["CUDA_CACHE_PATH"])


def test_compiled_kernels_start_as_a_copy_of_the_services_and_last(service):
    (theirs := service / ".nv/ComputeCache").mkdir(parents=True)
    (theirs / "index").write_text("the service's")
    before, ours = real.snapshot(service), kernels()
    assert (ours / "index").read_text() == "the service's"
    (ours / "index").write_text("ours")
    assert (kernels() / "index").read_text() == "ours"
    assert real.snapshot(service) == before


def test_compiled_kernels_last_though_the_home_folder_is_read_only(service, monkeypatch):
    access = os.access
    monkeypatch.setattr(os, "access", lambda at, *a, **k: at != Path.home() and access(at, *a, **k))
    assert kernels().parent == cache_dir()
