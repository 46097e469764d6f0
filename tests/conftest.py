import os
import socket

import pytest
from hypothesis import settings

from tests.support import real

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_outside_ollama(tmp_path_factory):
    """No test sees the developer's server, store or cache."""
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.startswith("OLLAMA_")]:
            patch.delenv(name)
        patch.setenv("OLLAMA_HOST", f"127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("empty-store")))
        patch.setenv("TUNER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("COLUMNS", "120")
        yield


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def ollama():
    return real.program()


@pytest.fixture(scope="session")
def stocked_store(tmp_path_factory, ollama):
    """A user's store with `smol:f16`. Tests that change a store take `real.copy_store` of it."""
    store = tmp_path_factory.mktemp("store")
    with real.users_server(store, tmp_path_factory.mktemp("home")) as server:
        server.create("smol:f16", f'FROM "{real.safetensors()}"')
    return store


@pytest.fixture
def store(stocked_store, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(stocked_store))
    return stocked_store
