"""Several tuners on one study: real processes and real PostgreSQL, with stand-in servers."""

import os
import re
import signal
import socket
import time
from functools import partial
from pathlib import Path

import optuna
import psycopg
import pytest

from tests import standin
from tests.support import postgres as database
from tests.support import real
from tests.support.forked import Run, left_running, set_existing
from tuner.core.errors import TunerError
from tuner.ollama.process import ServerProcess
from tuner.storage import database as storage
from tuner.storage.database import Storage
from tuner.storage.optuna_adapter import OptunaAdapter

SPACE = "num_batch: {min: 8, max: 100}\nquantization: [f16, q8_0]\n"


@pytest.fixture(scope="module")
def postgres():
    with database.postgres() as server:
        yield server


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(standin.stock(tmp_path / "store", "tiny:1b", "f16")))
    Path("space.yaml").write_text(SPACE)


def arguments(program, *more):
    call = ["--model", "tiny:1b", "--prompt", real.PROMPT]
    call += [] if "--answer-tokens" in more else ["--answer-tokens", 12]
    return ["--ollama", program, *call, "--space", "space.yaml", "--json", *more]


def become(host):
    socket.gethostname = lambda: host
    set_existing(storage, BEAT_SECONDS=1)


def machine(name, url, study, *more, played="cpu", speed=60, version=standin.OLD):
    """A worker that shares nothing with the others but the database."""
    folder = Path(name).absolute()
    program = standin.install(folder, played, version, speed)
    shared = "--storage", url, "--study", study, "--out", folder / "out"
    own = {"TUNER_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
    return Run(
        *arguments(program, *shared, *more), prepare=partial(become, name), steady=True, **own
    )


def read(url, name):
    with Storage(url).opened() as opened:
        return opened.get(name)


def told(run):
    return {int(number) for number in re.findall(r"(?m)^ {2,3}(\d+) ", run.said)}


@pytest.mark.slow
def test_a_killed_worker_and_a_crashed_database_cost_no_trial(postgres, tmp_path):
    names, budget = "abc", 24
    runs = [machine(name, postgres.url, "shaken", "--trials", budget, speed=15) for name in names]
    victim, *others = runs
    victim.until(lambda: len(told(victim)) >= 5)
    while True:  # until it is caught in the middle of a trial
        victim.send(signal.SIGSTOP)
        with psycopg.connect(postgres.url) as connection:
            (timing,) = connection.execute(TIMING, [f'%"pid": {victim.process.pid}}}']).fetchone()
        if timing:
            break
        victim.send(signal.SIGCONT)
        time.sleep(0.03)
    victim.send(signal.SIGKILL)
    postgres.crash()
    others[0].until(lambda: "The database doesn't answer" in others[0].said)
    postgres.start()
    first, second = (run.ended().result for run in others)

    study = read(postgres.url, "shaken")
    assert study.searched == budget
    assert set().union(*map(told, runs)) <= {trial.number for trial in study.trials}
    assert len(study.baseline_samples()) == 3
    assert first["verdict"] == second["verdict"] == "faster"
    with psycopg.connect(postgres.url, client_encoding="utf8") as connection:
        states = {state for (state,) in connection.execute("SELECT state::text FROM trials")}
    assert "FAIL" in states and "RUNNING" not in states
    assert [Path(name, "out", "Modelfile").exists() for name in names] == [False, True, True]
    assert left_running(tmp_path) == []


TIMING = """
    SELECT count(*) FROM trials JOIN trial_user_attributes USING (trial_id)
    WHERE state = 'RUNNING' AND key = 'tuner:worker' AND value_json LIKE %s
    AND NOT EXISTS (
        SELECT FROM study_user_attributes WHERE key LIKE '%%:trial'
        AND (value_json::jsonb ->> 'number')::int = trials.number
    )
"""


def test_a_trial_whose_worker_died_before_its_first_heartbeat_is_freed(postgres):
    shared = Storage(postgres.url).database
    shared.grace_period = 1
    OptunaAdapter.create(shared, "silent", {"seconds": False}, {})
    adapter = OptunaAdapter(shared, "silent")
    adapter.begin_trial({}, {}, {"host": "gone", "pid": 1})
    adapter.fail_stale_trials()
    assert [trial.state.name for trial in adapter.trials()] == ["RUNNING"]
    time.sleep(1.5)
    adapter.fail_stale_trials()
    assert [trial.state.name for trial in adapter.trials()] == ["FAIL"]
    optuna.delete_study(study_name="silent", storage=shared)
    shared.engine.dispose()


@pytest.mark.slow
def test_workers_share_the_rounds_and_go_on_if_one_dies_in_them(postgres):
    runs = [machine(name, postgres.url, "relay", "--trials", 8, speed=4) for name in "abc"]
    runs[0].until(lambda: any("Confirming against" in run.said for run in runs))
    victim, *others = sorted(runs, key=lambda run: "Confirming against" not in run.said)
    victim.send(signal.SIGKILL)
    assert [run.ended().result["verdict"] for run in others] == ["faster"] * 2
    assert len({each.machine_id for each in read(postgres.url, "relay").rounds}) > 1


def test_an_unlike_worker_is_refused_with_the_difference_and_no_password_shows(postgres):
    first = machine("a", postgres.url, "strict", "--trials", 200, played="24gb")
    first.until(lambda: told(first) - {0})
    join = partial(machine, "b", postgres.url, "strict", played="24gb")
    refusals = {
        "GPUs was .*4090.*3070": join(played="8gb").ended(2),
        "Ollama version was .*0.24.0.*0.32": join(version=standin.NEW).ended(2),
        "--answer-tokens was 12, and is 13": join("--answer-tokens", 13).ended(2),
        "--max-drift 0.01, and this has --max-drift 0.5": join("--max-drift", 0.5).ended(2),
    }
    first.send(signal.SIGINT)
    for difference, run in refusals.items():
        assert re.search(difference, run.said)

    shown = [*first.ended(130).texts, *(text for run in refusals.values() for text in run.texts)]
    shown += Run("show", "--storage", postgres.url).ended().texts
    shown += [path.read_text() for path in Path("a/out").glob("[Mo]*")]
    with psycopg.connect(postgres.url) as connection:
        shown += map(str, connection.execute("SELECT * FROM study_user_attributes"))
    assert len(shown) > 15 and not any(database.PASSWORD in text for text in shown)


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://tuner:hunter2@127.0.0.1:{}/postgres",
        "postgres://tuner@127.0.0.1:{}/postgres?password=hunter2",
        "postgresql://tuner:a@hunter2@127.0.0.1:{}/postgres",
        "postgresql://tuner:hunter2/postgres",
        "postgresql:/tuner:hunter2@127.0.0.1:{}/postgres",
        "postgresql//tuner:hunter2@127.0.0.1:{}/postgres",
        "tuner:hunter2@127.0.0.1:{}/postgres",
        "mysql://tuner:hunter2@127.0.0.1:{}/db",
        "host=127.0.0.1 port={} password=hunter2",
    ],
)
def test_a_storage_that_does_not_open_keeps_its_password(postgres, form):
    with pytest.raises(TunerError) as raised, Storage(form.format(postgres.port)).opened():
        pass
    assert "hunter2" not in str(raised.value)


def note_starts():
    def launch(server, settings, launch=ServerProcess._launch):
        os.write(2, f"sees {settings.get('CUDA_VISIBLE_DEVICES')}\n".encode())
        launch(server, settings)

    ServerProcess._launch = launch


@pytest.mark.slow
def test_a_worker_stays_on_its_own_gpus_and_waits_for_one_that_is_taken(tmp_path):
    Path("space.yaml").write_text('gpus: [null, "0", "1"]\nnum_batch: [64, 128]\n')
    program, cards = standin.install("standin", "4xh100", speed=5).absolute(), set()
    run = partial(Run, *arguments(program), prepare=note_starts, steady=True)
    run("--trials", 1, CUDA_VISIBLE_DEVICES="0,1").ended()
    second = run("--trials", 9, "--sampler", "grid", CUDA_VISIBLE_DEVICES="2,3")
    second.until(lambda: "Resuming" in second.said)
    third = run("--study", "other", "--trials", 1, CUDA_VISIBLE_DEVICES="3")
    third.until(lambda: "Waiting for it to end" in third.said)
    assert "Study other" not in third.said or not second.process.is_alive()
    trials = second.ended().result["trials"]
    third.ended()
    for listed in re.findall(r"sees (\S+)", second.said):
        cards |= set(listed.split(","))
    assert cards == {"2", "3", *(card.uuid[:12] for card in standin.MACHINES["4xh100"].cards[2:])}
    assert any(t["config"]["gpus"] != "0,1" and t["outcome"] != "ignored" for t in trials)


@pytest.mark.slow
def test_workers_divide_the_gpus_of_one_machine(tmp_path):
    program = standin.install("standin", "4xh100", speed=2).absolute()
    assert (
        "needs a CUDA, ROCm or Vulkan GPU" in Run(*arguments(program, "--workers", 5)).ended(2).said
    )
    pair = standin.install("pair", "pair").absolute()
    assert "like GPUs" in Run(*arguments(pair, "--workers", 2)).ended(2).said

    run = Run(*arguments(program, "--workers", 2, "--trials", 90))
    run.until(lambda: told(run) and len(read("studies.db", None).baseline_samples()) == 2)
    run.send(signal.SIGKILL)
    assert left_running(tmp_path) == []
    budget = read("studies.db", None).searched + 4
    Run(*arguments(program, "--workers", 2, "--trials", budget), steady=True).ended()
    study = read("studies.db", None)
    assert (study.searched, len(study.record.machine.gpus)) == (budget, 2)
    assert "share of the GPUs" in study.record.caveats[0]
    assert left_running(tmp_path, 0) == []
