"""Each fault at each stage, on the stand-in. benchmarks/soak.py kills the tuner on real Ollama."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import wakepy

from tests import standin
from tests.faults.injection import DATABASE, SERVERS, STAGES, STANDIN, inject
from tests.standin.faults import has_struck
from tests.support import real
from tests.support.forked import Run, left_running
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.measure.traffic import Traffic
from tuner.ollama import watchdog
from tuner.storage.database import Storage
from tuner.system.processes import guarded

pytestmark = pytest.mark.slow

WITH_A_SERVER = [stage for stage in STAGES if stage != "export"]
FILES = {"Modelfile", "ollama.env", ".tuner-written"}
OWN_SETTING = {"OLLAMA_CONTEXT_LENGTH": "2048"}  # without one, ollama.env is empty even when whole


class Scene:
    def __init__(self, folder):
        self.folder, self.store = folder, standin.stock(folder / "store", "tiny:1b", "f16")
        program = standin.install(folder / STANDIN, "cpu", speed=100)
        Path("space.yaml").write_text("quantization: [f16, q8_0]\n")
        self.arguments = ["--ollama", program, "--model", "tiny:1b", "--prompt", "Hello there"]
        self.arguments += ["--answer-tokens", 12, "--space", "space.yaml", "--out", "out", "--json"]
        self.before = real.snapshot(self.store)

    def run(self, *more, prepare=None, steady=True, **variables):
        places = {"OLLAMA_MODELS": str(self.store), "TUNER_CACHE": str(self.folder / "cache")}
        variables |= places | OWN_SETTING
        return Run(*self.arguments, *more, prepare=prepare, steady=steady, **variables)

    def require_unharmed(self, run):
        assert left_running(self.folder) == []
        assert real.snapshot(self.store) == self.before
        kept = stored_trials()
        assert {int(n) for n in re.findall(r"(?m)^ {3}(\d) ", run.said)} <= kept.keys()
        require_whole_or_absent(Path("out"))
        resumed = self.run().ended()
        assert kept.items() <= stored_trials().items()
        assert resumed.result["verdict"] == "faster"
        assert {path.name for path in Path("out").iterdir() if path.suffix != ".gguf"} == FILES
        require_whole_or_absent(Path("out"))
        assert not list(self.folder.rglob("*.partial*")) + list(
            Path("cache/tuner-cache/scratch").iterdir()
        )
        return resumed.result


def require_whole_or_absent(out):
    names = {path.name for path in out.glob("[!.]*") if path.suffix != ".gguf"}
    assert names <= FILES
    adapter = out / ".tuner-written"
    hashes = json.loads(adapter.read_text()) if adapter.exists() else []
    for name in names:
        assert hashlib.sha256((out / name).read_bytes()).hexdigest() in hashes, name
    if "Modelfile" in names:
        assert re.search(r"(?m)^FROM \S+\n", (out / "Modelfile").read_text())
    if "ollama.env" in names:
        assert "OLLAMA_CONTEXT_LENGTH=2048\n" in (out / "ollama.env").read_text()


def stored_trials():
    try:
        with Storage(DATABASE).opened() as storage:
            return {trial.number: trial.outcome.sample for trial in storage.get(None).trials}
    except BadInput:
        return {}


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.fixture
def decoy():
    """Another program, which answers as Ollama does."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"version": "0.24.0"}')

        do_POST = do_CONNECT = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal(scene, stage, fault):
    how = signal.Signals[fault]
    run = scene.run(prepare=partial(inject, stage, "runner-hangs"))
    run.until(lambda: has_struck(STANDIN))
    assert stage == "export" or left_running(scene.folder, 0)
    run.send(how)
    assert scene.require_unharmed(run.ended(-how if how == signal.SIGKILL else 130))["changes"]
    if how != signal.SIGKILL and stage not in ("start-up", "export"):
        assert run.result["verdict"] == "unconfirmed"


@pytest.mark.parametrize("stage", WITH_A_SERVER)
@pytest.mark.parametrize("fault", SERVERS)
def test_a_failing_server(scene, stage, fault):
    run = scene.run(prepare=partial(inject, stage, fault))
    # Only the user's own settings have no next trial to go on with.
    run.ended(*{"start-up": [1], "confirmation": [0, 1]}.get(stage, [0]))
    assert has_struck(STANDIN)
    assert ("Error: " in run.said) == bool(run.process.exitcode)
    scene.require_unharmed(run)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", ["disk-full", "database-locked", "database-corrupt"])
def test_a_failing_disk_or_database(scene, stage, fault):
    run = scene.run(prepare=partial(inject, stage, fault)).ended(1, 2)
    assert re.search("Error: .*(too large|disk|locked|not a database|malformed)", run.said)
    if fault == "database-corrupt":
        whole = Path("whole").read_bytes()
        assert DATABASE.read_bytes()[4096:] == whole[4096:]
        DATABASE.write_bytes(whole)
    assert scene.require_unharmed(run)["changes"]


@pytest.mark.parametrize("stage", WITH_A_SERVER)
@pytest.mark.parametrize("fault", ["port-taken"])
def test_a_port_that_another_program_takes_first(scene, stage, fault, decoy):
    Path("space.yaml").write_text("quantization: [f16, q8_0]\nflash_attention: false\n")
    run = scene.run(prepare=partial(inject, stage, fault, decoy.server_port)).ended()
    assert decoy.asked == []
    assert run.result["trials"][1]["outcome"] == "measured"
    scene.require_unharmed(run)


@pytest.mark.parametrize("scheme", ["http", "socks5", "no such"])
def test_a_proxy_in_the_environment(scene, decoy, scheme):
    names = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "all_proxy")
    proxies = dict.fromkeys(names, f"{scheme}://127.0.0.1:{decoy.server_port}")
    run = scene.run(**proxies, NO_PROXY="", no_proxy="").ended()
    assert (run.result["verdict"], decoy.asked) == ("faster", [])


def test_a_check_does_not_outlive_a_killed_tuner(scene):
    run = scene.run("--check", f"touch {scene.folder}/checking; sleep 60 & sleep 60")
    run.until(Path("checking").exists)
    run.send(signal.SIGKILL)
    scene.require_unharmed(run.ended(-signal.SIGKILL))


def test_a_command_does_not_outlive_a_killed_guardian(tmp_path):
    program = "import time; print(flush=True); time.sleep(60)"
    with guarded(
        [sys.executable, "-c", program, str(tmp_path)], stdout=subprocess.PIPE
    ) as guardian:
        guardian.stdout.readline()
        guardian.kill()
    assert left_running(tmp_path) == []


def test_the_timeout_holds_while_a_build_hangs(scene):
    run = scene.run("--timeout", "9h", prepare=hang_as_time_runs_out).ended()
    assert has_struck(STANDIN)
    assert (run.result["verdict"], len(run.result["trials"])) == ("unconfirmed", 1)


def hang_as_time_runs_out():
    inject("build", "runner-hangs")
    watchdog.IDLE_SHARE = -1  # so that it never counts as hung
    Deadline.left = property(lambda _: 0 if has_struck(STANDIN) else 30_000)


def close_the_terminal():
    terminal, ours = os.openpty()
    os.dup2(ours, 2)
    os.close(terminal)


def test_a_study_outlives_its_terminal(scene):
    assert scene.run(prepare=close_the_terminal).ended().result["verdict"] == "faster"


def deny(*kinds):
    def refuse(*arguments, **options):
        raise PermissionError(1, "Operation not permitted")

    for kind in kinds:
        setattr(Path, kind, refuse)


def test_hard_links_stand_in_for_symbolic_ones(scene):
    refused = scene.run(prepare=partial(deny, "symlink_to", "hardlink_to")).ended(1)
    assert "set TUNER_CACHE to a folder on the same drive" in refused.said
    scene.require_unharmed(scene.run(prepare=partial(deny, "symlink_to")).ended())


def test_idle_sleep_is_held_off_while_a_trial_is_timed(scene):
    run = scene.run(prepare=tell_if_awake, WAKEPY_FAKE_SUCCESS="1").ended()
    assert set(re.findall(r"awake: (\w+)", run.said)) == {"True"}


def tell_if_awake():
    def call(*arguments, timed=Traffic.call, **keywords):
        os.write(2, f"awake: {bool((mode := wakepy.current_mode()) and mode.active)}\n".encode())
        return timed(*arguments, **keywords)

    Traffic.call = call
