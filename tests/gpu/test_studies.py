"""Studies on simulated GPUs, with real processes."""

import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import standin
from tests.support import real
from tuner.commands.steps.server_setup import ALWAYS_KNOWN, private_ollama
from tuner.core.deadline import Deadline
from tuner.core.errors import TunerError
from tuner.core.progress import Progress
from tuner.measure.calibration import calibrate
from tuner.measure.trial_runner import TrialRunner
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess
from tuner.workload.reading import load_workload

ROOT = Path(__file__).parents[2]
MODEL = "llama3.1:8b"


@pytest.fixture
def program(tmp_path, monkeypatch):
    store = standin.stock(tmp_path / "store", MODEL, "q4_K_M", num_ctx=32768)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    return standin.install(tmp_path / "standin", "8gb", speed=60)


@contextmanager
def users_server(program, tmp_path, monkeypatch):
    launcher = LocalLauncher(program)
    with ServerProcess(launcher, tmp_path / "store", tmp_path / "users", Deadline()) as server:
        server.start({})
        monkeypatch.setenv("OLLAMA_HOST", server.environment["OLLAMA_HOST"])
        yield server.client


class Told(Progress):
    def __init__(self, on_pause=lambda: None):
        self.lines, self.on_pause = [], on_pause

    def note(self, text):
        self.lines.append(text)

    def warn(self, text):
        self.lines.append(text)
        self.on_pause()


def opened(program, progress, **keywords):
    workload = load_workload(real.PROMPT, [], {}, None, 32)
    return private_ollama(program, MODEL, workload, progress, Deadline(), **keywords)


def test_a_model_on_the_users_server_is_unloaded_only_when_asked(program, tmp_path, monkeypatch):
    with users_server(program, tmp_path, monkeypatch) as users:
        users.ask({"model": MODEL})
        with pytest.raises(TunerError, match="tune run --unload"), opened(program, Told()):
            pass
        assert users.loaded()
        with opened(program, Told(), unload=True) as setup:
            assert not users.loaded()
            with setup.server.load(setup.server.own_config([*ALWAYS_KNOWN])) as loaded:
                assert loaded.devices[0].free_bytes > 7e9


def test_a_study_pauses_while_the_users_server_has_the_gpu(program, tmp_path, monkeypatch):
    with users_server(program, tmp_path, monkeypatch) as users:
        left_alone = []

        def finish():
            left_alone.append((bool(users.loaded()), setup.server.processes()))
            users.unload()

        told = Told(lambda: threading.Timer(0.2, finish).start())
        with opened(program, told, unload=True) as setup:
            found = calibrate(setup.server, setup.server.own_config([*ALWAYS_KNOWN]), 0, told)
            trial_runner, warm_ups = (
                TrialRunner(setup.server, found.profile, found.baseline, []),
                [],
            )

            def intrude(*_):
                warm_ups.append(
                    warm_ups or users.ask({"model": MODEL, "options": {"num_ctx": 256}})
                )

            monkeypatch.setattr(trial_runner, "_warm_up", intrude)
            outcome = trial_runner(found.baseline | {"num_ctx": 2048})
    assert left_alone == [(True, [])]
    assert len(warm_ups) >= 2
    assert outcome.effective["num_gpu"] == 33
    assert [line.split()[0] for line in told.lines] == ["Paused:", "The"]


def test_gpu_check_prints_estimated_beside_measured(program, gpus):
    command = [sys.executable, "-m", "benchmarks.gpu.check", "--ollama", program]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "RTX 3070" in printed
    assert printed.count("answer tokens/s") == printed.count("NVML") >= 4


@pytest.mark.quiet
@pytest.mark.slow
def test_the_command_ends_a_spill_and_exports_what_it_timed(program, gpus, tmp_path, monkeypatch):
    Path("space.yaml").write_text("num_gpu: auto\nkv_cache_type: [null, q8_0]\nnum_batch: [256]")
    standin.stock(tmp_path / "store", "qwen2.5:14b", "q4_K_M")
    with users_server(program, tmp_path, monkeypatch) as users:
        users.ask({"model": MODEL})
        arguments = ["--ollama", program, "--model", "qwen2.5:14b", "--prompt", real.PROMPT]
        arguments += ["--answer-tokens", 100, "--space", "space.yaml"]
        arguments += ["--trials", 4, "--out", "out"]
        assert "--unload" in real.cli(*arguments, status=1).stderr
        winner = real.cli_json(*arguments, "--unload")["winner"]
    lines = Path("out/Modelfile").read_text().splitlines()
    assert {f"PARAMETER num_gpu {winner['config']['num_gpu']}", "PARAMETER num_ctx 4096"} <= {
        *lines
    }
    assert "of 49 layers are on the GPU" in " ".join(real.cli("show").stdout.split())
