import pytest

from tests.host.gateway import TOKEN, Gateway
from tests.support import real
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput, TunerError
from tuner.core.progress import Progress
from tuner.ollama import remote_client
from tuner.ollama.address import Address


@pytest.fixture(autouse=True)
def with_a_token(monkeypatch):
    monkeypatch.setenv("OLLAMA_API_KEY", TOKEN)
    monkeypatch.setattr(remote_client, "PAUSES", (0, 0, 0))


def version(gateway):
    with remote_client.RemoteClient(Address.of(gateway.url), Deadline(), Progress()) as client:
        return client.version()


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("box", "http://box:11434"),
        ("0.0.0.0:8080", "http://127.0.0.1:8080"),
        ("https://llm.example/ollama/v1/", "https://llm.example/ollama"),
        ("https://me:hunter2@llm.example", "https://llm.example"),
        ("me:hunter2@box", "http://box:11434"),
    ],
)
def test_an_address_is_shown_without_credentials(given, shown):
    assert str(Address.of(given)) == shown
    assert "hunter2" not in repr(Address.of(given))


def test_a_password_in_the_address_is_sent_as_basic_authentication():
    assert Address.of("http://me:pw@box").headers["authorization"] == "Basic bWU6cHc="


@pytest.mark.parametrize("given", ["", "ftp://box", "http://me:hunter2@box:x", "box?key=hunter2"])
def test_a_bad_address_is_refused_and_not_quoted(given):
    with pytest.raises(BadInput) as refusal:
        Address.of(given)
    assert "hunter2" not in str(refusal.value)


def test_headers_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("TUNER_HEADERS", "X-Team: blue\r\n\nX-Key:a:b\n")
    with Gateway() as gateway:
        version(gateway)
    assert (gateway.headers["x-team"], gateway.headers["x-key"]) == ("blue", "a:b")
    monkeypatch.setenv("TUNER_HEADERS", "X-Team: blue\nhunter2")
    with pytest.raises(BadInput, match=r"^Line 2 of TUNER_HEADERS is no header\. [^2]*$"):
        Address.of("box")


@pytest.mark.parametrize("failure", [429, 502, 503, 504, "drop"])
def test_a_passing_failure_is_tried_again(failure):
    failures = [failure] * 3
    with Gateway(fail=lambda *_: failures.pop() if failures else None) as gateway:
        assert version(gateway) == "0.24.0"
    assert len(gateway.seen) == 4


@pytest.mark.parametrize(
    ("failure", "words", "attempts"),
    [
        (403, "Check your token", 1),
        (302, "login page", 1),
        (404, "doesn't come from Ollama", 1),
        (503, "it is busy", 4),
        (504, "proxy_read_timeout", 4),
        ("drop", "dropped", 4),
    ],
)
def test_a_lasting_failure_names_cause_and_fix(failure, words, attempts):
    with Gateway(fail=lambda *_: failure) as gateway, pytest.raises(TunerError) as error:
        version(gateway)
    assert words in str(error.value)
    assert TOKEN not in str(error.value)
    assert len(gateway.seen) == attempts


@pytest.mark.parametrize("command", ["run", "diagnose"])
def test_a_wrong_token_is_never_printed(monkeypatch, command):
    monkeypatch.setenv("OLLAMA_API_KEY", "wrong-token")
    with Gateway() as gateway:
        ended = real.cli(command, "--host", gateway.url, status=1)
    assert "401" in ended.stderr
    assert "OLLAMA_API_KEY" in ended.stderr
    assert "wrong-token" not in ended.stdout + ended.stderr


def test_only_one_way_to_a_server_can_be_given():
    assert "only one" in real.cli("--host", "127.0.0.1:1", "--ollama", "x", status=2).stderr
