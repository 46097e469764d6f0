"""`--serve-command`, with a wrapper that treats real Ollama as `docker run` treats a container."""

import shlex
import signal
import subprocess
import time

import psutil
import pytest

from tests.support import real
from tuner.core.deadline import Deadline
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.models.builder import ModelBuilder, cached_name
from tuner.ollama.command_launcher import CommandLauncher
from tuner.ollama.process import ServerProcess

CALL = ("--model", "smol:f16", "--prompt", "Count to thirty in words.", "--answer-tokens", 8)


@pytest.fixture
def wrapper(tools, ollama, tmp_path):
    """The server gets only the file's variables, is no child of ours, and ends only if asked."""
    script = tools.script(
        "contain",
        f"""
        echo "$2" >> {tmp_path}/ports
        (env -i PATH="$PATH" HOME={tmp_path} setsid sh -c 'echo $$ > "$0"
            while read -r line; do export "$line"; done < "$1"
            exec "$2" serve' {tmp_path}/pid-$2 "$1" {ollama} &)
        trap 'kill $(cat {tmp_path}/pid-$2); exit' TERM
        while sleep 1 & wait $!; kill -0 $(cat {tmp_path}/pid-$2); do :; done
        """,
    )
    return f"{shlex.quote(str(script))} {{env_file}} {{port}}"


def survivors(folder):
    found = []
    for path in folder.glob("pid-*"):
        try:
            process = psutil.Process(int(path.read_text()))
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        except (psutil.Error, ValueError):
            continue
    return found


@pytest.mark.quiet
@pytest.mark.slow
def test_a_study_searches_server_settings_through_the_command(
    store, wrapper, tmp_path, monkeypatch
):
    monkeypatch.setenv("OLLAMA_NUM_CTX", "4096")
    (tmp_path / "space.yaml").write_text("flash_attention: auto\n")
    before = real.snapshot(store)
    ended = real.cli(
        *CALL, "--serve-command", wrapper, "--space", "space.yaml", "--max-drift", "off"
    )
    trials = real.cli_json("show")["trials"]
    assert [(t["config"]["flash_attention"], t["outcome"]) for t in trials[:2]] == [
        (None, "measured"),
        (False, "measured"),
    ]
    assert len((tmp_path / "ports").read_text().split()) >= 2
    assert not survivors(tmp_path)
    assert real.snapshot(store) == before
    assert b"contain" not in (tmp_path / "studies.db").read_bytes()
    # The cheap checks come before the first call.
    assert ended.stderr.index("unknown-variable") < ended.stderr.index("Making your call")


def test_the_server_ends_with_a_killed_tuner(store, wrapper, tmp_path):
    command = real.command(*CALL, "--serve-command", wrapper)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tuner:
        next(line for line in tuner.stderr if "Making your call" in line)
        (server,) = survivors(tmp_path)
        family = [server, *server.children()]
        tuner.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 60
    while survivors(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert len(family) == 2
    assert not survivors(tmp_path)


def test_a_file_is_imported_and_its_runner_counts_as_ours(store, wrapper, tmp_path):
    launcher = CommandLauncher.saved(wrapper)
    weights = max((store / "blobs").iterdir(), key=lambda blob: blob.stat().st_size)
    builder = ModelBuilder(launcher, tmp_path, Progress(), Deadline())
    model = builder.imported([("FROM", weights)], cached_name("x", "y", "z"))
    assert model.header.quantization == "f16"
    with ServerProcess(launcher, builder.store.root, tmp_path / "home", Deadline()) as server:
        server.start({})
        server.client.ask({"model": "x/y:z"})
        assert server.resident_bytes() > model.weights.size


def test_a_command_that_ignores_our_store_is_refused(ollama, store, tmp_path):
    command = f"OLLAMA_MODELS={tmp_path}/theirs {ollama} serve"
    ended = real.cli(*CALL, "--serve-command", command, status=2)
    assert "doesn't use the store" in ended.stderr


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("true", 1, "foreground"),
        ("no-such-program serve", 1, "not found"),
        ("serve {prot}", 2, "Did you mean port?"),
        (" ", 2, "is empty"),
    ],
)
def test_a_command_that_starts_no_server_is_explained(store, command, status, words):
    assert words in real.cli(*CALL, "--serve-command", command, status=status).stderr


def test_a_server_that_outlives_its_command_is_reported(ollama, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.ollama.command_launcher.LINGER_SECONDS", 0.2)
    command = (
        f"(setsid sh -c 'echo $$ > {tmp_path}/pid-1; exec {ollama} serve' 3>&- 4>&- &); sleep 99"
    )
    launcher = CommandLauncher.saved(command)
    server = ServerProcess(launcher, tmp_path / "store", tmp_path / "home", Deadline())
    try:
        server.start({})
        with pytest.raises(TunerError, match="still runs"):
            server.stop()
    finally:
        for process in survivors(tmp_path):
            process.kill()
