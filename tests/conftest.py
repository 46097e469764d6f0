import functools
import multiprocessing
import os
import socket
import tempfile

import pytest
from hypothesis import settings

from tests.support import real
from tests.support.thin import thinned

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


SIDE_BY_SIDE = (
    *("unit/", "faults/", "standin/", "stored/", "test_workers", "test_packages"),
    *("diagnose/test_reports", "diagnose/test_rules", "host/test_access"),
    *("gpu/test_plan", "gpu/test_estimates", "gpu/test_knobs", "gpu/test_virtual"),
    *("handover/test_modelfile_text", "handover/test_pages", "real/test_variants"),
    *("real/test_store", "host/test_fallback", "gpu/test_allocation"),
)


def pytest_addoption(parser):
    parser.addoption("--every-fault", action="store_true", help="Each fault at each stage.")


def pytest_generate_tests(metafunc):
    """Without --every-fault, each fault meets every third stage."""
    if mark := metafunc.definition.get_closest_marker("faults"):
        (faults, stages), step = mark.args, 1 if metafunc.config.option.every_fault else 3
        pairs = [(f, s) for n, f in enumerate(faults) for s in list(stages)[n % step :: step]]
        metafunc.parametrize(("fault", "stage"), pairs)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if real.CHOSEN:  # these are about other programs, which may be unable to read its store
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("older")])
        items[:] = [item for item in items if not item.get_closest_marker("older")]
    for item in items:
        if not item.nodeid.removeprefix("tests/").startswith(SIDE_BY_SIDE):
            item.add_marker("quiet")
        if {"ollama", "stocked_store"} & set(item.fixturenames):
            item.add_marker("real")


@pytest.fixture(scope="session", autouse=True)
def no_outside_ollama(tmp_path_factory):
    """No test sees the developer's server, store, cache or locks."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("OLLAMA_")]:
            patch.delenv(name)
        patch.setenv("OLLAMA_HOST", f"127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("empty-store")))
        patch.setenv("TUNER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TMPDIR", locks := str(tmp_path_factory.mktemp("locks")))
        patch.setattr(tempfile, "tempdir", locks)
        patch.setenv("COLUMNS", "120")
        yield


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for run in multiprocessing.active_children():  # of a test that failed
        run.kill()


@pytest.fixture(scope="session")
def ollama():
    return real.program()


@pytest.fixture(scope="session")
def thin_weights(tmp_path_factory):
    return thinned(real.safetensors(), tmp_path_factory.mktemp("thin") / "weights")


@pytest.fixture(scope="session")
def thin_gguf(thin_weights):
    """Gives the file, at a quantization if one is named."""

    @functools.cache
    def made(kind=None):
        return real.gguf(thin_weights, thin_weights.with_name(f"{kind or 'f16'}.gguf"), kind)

    return made


@pytest.fixture(scope="session")
def stocked_store(tmp_path_factory, ollama, thin_gguf):
    """A user's store with `smol:f16`. Tests that change a store take `real.copy_store` of it."""
    store = tmp_path_factory.mktemp("store")
    with real.users_server(store, tmp_path_factory.mktemp("home")) as server:
        server.create("smol:f16", f'FROM "{thin_gguf()}"')
        server.settle("smol:f16")
    return store


@pytest.fixture
def store(stocked_store, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(stocked_store))
    return stocked_store
