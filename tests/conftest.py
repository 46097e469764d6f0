import multiprocessing
import os
import socket
import tempfile

import pytest
from hypothesis import settings

from tests.support import postgres, real
from tests.support.thin import thinned

collect_ignore = ["systems"]  # a suite of its own, which also runs on Windows and macOS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A test that uses one of these fixtures needs no marker of its own.
MARKED_BY_FIXTURE = {
    "real": {"ollama", "stocked_store", "thin_weights"},
    "external": {"browser", "conda_prefix", "nvml_library", "postgres"},
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if real.CHOSEN:  # these are about other programs, which may be unable to read its store
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("older")])
        items[:] = [item for item in items if not item.get_closest_marker("older")]
    for item in items:
        for marker, fixtures in MARKED_BY_FIXTURE.items():
            if fixtures & set(item.fixturenames):
                item.add_marker(marker)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keeps `make test-fast` free of downloads, even where they are already in the cache."""

    def refuse(*arguments):
        pytest.fail("Mark this test `real` or `external`: it needs a program or a download.")

    with pytest.MonkeyPatch.context() as patch:
        if not any(map(item.get_closest_marker, MARKED_BY_FIXTURE)):
            patch.setattr(real, "program", refuse)
            patch.setattr(real, "safetensors", refuse)
            patch.setattr(postgres, "programs", refuse)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def no_outside_ollama(tmp_path_factory):
    """No test sees the developer's server, store, cache or locks."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("OLLAMA_")]:
            patch.delenv(name)
        patch.setenv("OLLAMA_HOST", f"127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("empty-store")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("TUNER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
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
def thin_weights():
    return real.kept("thin", lambda target: thinned(real.safetensors(), target))


@pytest.fixture(scope="session")
def thin_gguf(thin_weights):
    """Gives the file, at a quantization if one is named."""

    def made(kind=None):
        name = f"{kind or 'f16'}.gguf"
        return real.kept(name, lambda target: real.gguf(thin_weights, target, kind))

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
