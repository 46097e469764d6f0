"""Real clients on real Ollama, with the recorder and without."""

import pytest

from tests.record import clients
from tests.record.recorder import recording
from tests.support import real

# Ollama makes these up anew for each answer, or they depend on what its cache holds.
TRANSIENT = ("id", "created", "created_at", "_duration", "timings")


@pytest.fixture(scope="module")
def url(ollama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    with real.users_server(folder / "store", folder / "home") as server:
        server.create(clients.MODEL, clients.modelfile(real.whole_gguf()))
        yield f"http://{server.host}"


def lasting(value):
    if isinstance(value, dict):
        return {key: lasting(inner) for key, inner in value.items() if not key.endswith(TRANSIENT)}
    if isinstance(value, list | tuple):
        return list(map(lasting, value))
    return lasting(value.model_dump()) if hasattr(value, "model_dump") else value


def test_each_client_gets_the_same_stream_with_a_tool_call(url):
    """One test, so that only one of pytest's processes loads the model."""
    with recording("--host", url) as recorder:
        for kind in clients.CLIENTS:
            direct = kind(url)
            call, answer = clients.converse(direct)
            assert "get_weather" in str(call) and "Paris" in str(call)
            assert len(list(filter(direct.text, answer))) > 1
            assert lasting(clients.converse(kind(recorder.url))) == lasting([call, answer])
    lines = recorder.lines()
    turns = [(line["url"], len(line["body"]["messages"])) for line in lines]
    assert turns == [(kind.route, count) for kind in clients.CLIENTS for count in (1, 3)]
    assert all(clients.RESULT in str(line["body"]) for line in lines[1::2])
    assert "secret" not in recorder.file.read_text()
