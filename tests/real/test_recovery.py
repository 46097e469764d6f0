"""Faults of the moment on real Ollama: the same run, or the next, ends with the right winner."""

import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import real
from tuner.commands.options import parse_options
from tuner.commands.tune import run
from tuner.core.progress import Progress
from tuner.ollama.client import Client

pytestmark = [pytest.mark.quiet, pytest.mark.slow]

BATCH = 64  # several times as fast as the model's own
BATCHES = f"num_batch: [null, {BATCH}]\n"
LOSSY = f"num_batch: {BATCH}\nquantization: q8_0\n"
CONFIRMING = "Confirming"


class Saboteur(Progress):
    """Causes a fault just before those requests of the right winner that `aims_at` picks."""

    def __init__(self, monkeypatch, method, aims_at, fault, times=1):
        self.stage_now = ""
        self.struck = 0
        self.times = times
        send = getattr(Client, method)

        def sabotaged(client, body, *arguments):
            is_winner = body.get("options", {}).get("num_batch") == BATCH
            if is_winner and self.struck < self.times and aims_at(self.stage_now, body):
                self.struck += 1
                fault()
            return send(client, body, *arguments)

        monkeypatch.setattr(Client, method, sabotaged)

    def stage(self, text, *counts):
        self.stage_now = text


def runners():
    """Of the servers that this test has started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if {"--model", "-m"} & set(process.cmdline()) and "blobs" in str(process.cmdline()):
                found.append(process)
    return found


def freeze_runner():
    (runner,) = runners()
    runner.suspend()
    return runner


def kill_runner_in_the_next_call():
    """Not before it: Ollama silently replaces a runner that died between calls."""
    (runner,) = runners()
    threading.Timer(0.04, runner.kill).start()


def kill_server():
    """For a call that is too short to be hit."""
    (runner,) = runners()
    runner.parent().kill()
    runner.kill()


def kill_the_next_runner():
    def wait_and_kill():
        while not (started := set(runners()) - before):
            time.sleep(0.001)
        started.pop().kill()

    before = set(runners())
    threading.Thread(target=wait_and_kill, daemon=True).start()


def is_timed(body):
    return real.PROMPT[-40:] in body.get("prompt", "")


@pytest.fixture
def tune(models, ollama):
    def study(progress, space=BATCHES, **options):
        Path("space.yaml").write_text(space)
        call = {"model": "slow", "prompt": real.PROMPT, "answer_tokens": 8, "space": "space.yaml"}
        guard = {"max_drift": 0.1 if space is LOSSY else "off"}  # a thinned model is touchy
        server = options or {"ollama": ollama}
        return run(parse_options(**call, **guard, **server), progress)

    return study


def assert_right_winner(result):
    assert (result.verdict, result.winner.config["num_batch"]) == ("faster", BATCH), result.note
    assert result.faults == []


def assert_no_verdict(result, cause):
    assert (result.verdict, result.winner.trial) == ("unconfirmed", 0)
    assert cause in result.note and "run the same command again" in result.note


def test_a_runner_that_is_killed_as_it_loads_is_not_out_of_memory(tune, monkeypatch):
    def loading(stage, body):
        return "prompt" not in body

    saboteur = Saboteur(monkeypatch, "ask", loading, kill_the_next_runner, times=2)
    result = tune(saboteur)
    assert saboteur.struck == 2
    assert {trial.outcome for trial in result.trials} == {"measured"}
    assert_right_winner(result)


def test_a_runner_that_is_killed_in_confirmation_bars_no_finalist(tune, monkeypatch):
    def confirming(stage, body):
        return stage.startswith(CONFIRMING) and is_timed(body)

    saboteur = Saboteur(monkeypatch, "stream", confirming, kill_runner_in_the_next_call)
    assert_right_winner(tune(saboteur))
    assert saboteur.struck == 1


def test_one_slow_sample_does_not_end_a_configuration(tune, monkeypatch):
    saboteur = Saboteur(monkeypatch, "stream", lambda stage, body: is_timed(body), freeze_runner)
    result = tune(saboteur)
    assert [trial.outcome for trial in result.trials[:2]] == ["measured", "too-slow"]
    assert_right_winner(result)


def test_a_drift_check_that_kills_broke_off_is_made_up_for_and_confirmed(tune, monkeypatch):
    def comparing(stage, body):
        return "logprobs" in body

    saboteur = Saboteur(monkeypatch, "ask", comparing, kill_server, times=99)
    assert_no_verdict(tune(saboteur, LOSSY), "its drift can't be measured")
    assert saboteur.struck == 2
    saboteur.times = 0
    assert_right_winner(tune(saboteur, LOSSY))


def test_weights_that_a_full_disk_kept_out_are_built_once_there_is_room(tune, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(Path("cache").absolute()))
    with monkeypatch.context() as full:
        usage = shutil.disk_usage(".")._replace(free=1_000_000)
        full.setattr(shutil, "disk_usage", lambda path: usage)
        assert_no_verdict(tune(Progress(), LOSSY), "Building q8_0 needs")
    assert_right_winner(tune(Progress(), LOSSY))


def test_an_answer_that_another_client_made_late_bars_no_finalist(
    tune, models, tmp_path, monkeypatch
):
    def confirming(stage, body):
        return stage.startswith(CONFIRMING) and is_timed(body)

    def take_the_only_slot():
        call = real.long_call("slow", 3000)
        call["options"]["num_batch"] = BATCH
        stream = server.http.stream("POST", "/api/generate", json=call)
        lines = stream.__enter__().iter_lines()
        next(lines)
        others.append((stream, lines))

    def leave_after_a_timeout(client, body, seconds, generate=Client.generate_once):
        try:
            return generate(client, body, seconds)
        except Exception:
            late.append(body)
            others.pop()[0].__exit__(None, None, None)
            raise

    others, late = [], []
    store = real.copy_store(models, tmp_path / "store")
    with real.users_server(store, tmp_path / "home", {"OLLAMA_NUM_PARALLEL": "1"}) as server:
        saboteur = Saboteur(monkeypatch, "stream", confirming, take_the_only_slot)
        monkeypatch.setattr(Client, "generate_once", leave_after_a_timeout)
        assert_right_winner(tune(saboteur, host=server.host))
    assert len(late) == 1
