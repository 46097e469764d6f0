"""On a real Ollama: the server at TUNER_TEST_HOST, or TUNER_TEST_OLLAMA, or the one here."""

import os
import subprocess

import pytest

from tests.systems.user import is_listening, wait_until
from tuner.core.progress import Progress
from tuner.ollama.installation import find_installation
from tuner.ollama.process import free_port

MODEL = "smol:f16"


@pytest.fixture
def host(user):
    """A server that has the model. With a program, a study on a private server makes that."""
    if given := os.environ.get("TUNER_TEST_HOST"):
        yield given
        return
    program = os.environ.get("TUNER_TEST_OLLAMA") or find_installation(None, Progress()).program
    user.variables["OLLAMA_MODELS"] = str(user.folder / "real models")
    assert user.json("--ollama", program, "--prompt", "Hi", "--trials", 1, "--answer-tokens", 8)[
        "trials"
    ]
    assert not user.processes()
    address = f"127.0.0.1:{free_port()}"
    variables = user.variables | {"OLLAMA_HOST": address}
    with (user.folder / "server.log").open("wb") as log:
        server = subprocess.Popen([program, "serve"], env=variables, stdout=log, stderr=log)
    try:
        wait_until(lambda: is_listening(address))
        user.tune("apply", "--name", MODEL, "--trial", 0, "--host", address)
        yield address
    finally:
        server.kill()
        server.wait()


def test_a_study_on_a_running_server_is_applied_and_verified(user, host):
    there = "--host", host.replace("127.0.0.1", "localhost")
    call = "--model", MODEL, "--prompt-file", "prompt é.txt", "--answer-tokens", 8
    (user.folder / "space.yaml").write_text("num_batch: [64]\n")
    result = user.json(*call, *there, "--space", "space.yaml", "--trials", 2)
    assert result["workload"]["prompt_tokens"] > 400
    assert [trial["outcome"] for trial in result["trials"]] == ["measured"] * 2
    user.tune("apply", "--name", "applied", "--trial", 1, *there)
    assert user.json("diagnose", "--model", "applied", *there)["tokens"]["prompt"] > 100
