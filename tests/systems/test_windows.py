"""What only Windows does."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from tests import standin
from tests.standin import faults
from tests.systems.user import ended, files_in, is_listening, read_until, wait_until
from tuner.ollama.process import free_port


def at_a_console(user, *arguments):
    script = sys.executable, Path(__file__).with_name("terminal.py")
    options = {"stdin": subprocess.PIPE, "creationflags": subprocess.CREATE_NO_WINDOW}
    user.variables.pop("COLUMNS")
    return user.start(*arguments, through=script, **options)


def after_ctrl_c(console):
    console.stdin.write(b".")
    console.stdin.flush()
    console.wait(30)  # a first call's own deadline is an hour away
    return json.loads(ended(console)[0])


@pytest.mark.parametrize("load", [(), ("--concurrency", 2)])
def test_ctrl_c_ends_a_wait_for_the_server(user, load):
    faults.lay(user.standin, "answer", "runner-hangs")
    console = at_a_console(user, *user.study(*load))
    wait_until(lambda: faults.has_struck(user.standin))
    shown = after_ctrl_c(console)
    assert shown["status"] == 130 and "Interrupted" in shown["screen"]
    user.require_none_left()


def test_ctrl_c_ends_a_recording_and_keeps_it(user):
    port, upstream = free_port(), f"127.0.0.1:{free_port()}"
    subprocess.Popen([user.program, "serve"], env=user.variables | {"OLLAMA_HOST": upstream})
    wait_until(lambda: is_listening(upstream))
    console = at_a_console(user, "record", "-o", "é.jsonl", "--port", port, "--host", upstream)
    wait_until(lambda: is_listening(f"127.0.0.1:{port}"))
    body = {"model": "llama3.1:8b", "prompt": "Zoë", "options": {"num_predict": 4}}
    httpx.post(f"http://127.0.0.1:{port}/api/generate", json=body, trust_env=False)
    assert after_ctrl_c(console)["status"] == 0
    assert "Zoë" in str(json.loads((user.folder / "é.jsonl").read_bytes()))


def test_the_console_shows_every_letter_and_no_escape_code(user):
    console = at_a_console(user, *user.study("--trials", 2, "--study", "Zoë ж"))
    screen = json.loads(ended(console)[0])["screen"]
    assert "Study Zoë ж: " in screen and "answer, 16" in screen
    assert not {"\x1b", "←", "\ufffd"} & set(screen)


def test_models_on_another_drive_are_used_where_they_are(user):
    with tempfile.TemporaryDirectory(dir=os.environ.get("TUNER_TEST_DRIVE", "D:/")) as name:
        drive = Path(name)
        assert drive.stat().st_dev != user.folder.stat().st_dev, "name one in TUNER_TEST_DRIVE"
        store = standin.stock(drive / "models", "llama3.1:8b", "q4_K_M")
        user.variables["OLLAMA_MODELS"], before = str(store), files_in(drive)
        killed = user.start(*user.study("--trials", 500))
        read_until(killed, "Timing your current settings")
        killed.kill()
        user.require_none_left()
        assert user.json(*user.study("--trials", 2))["trials"]
        assert files_in(drive) == before and list(drive.iterdir()) == [store]


def test_a_model_that_the_users_server_has_open_can_be_tuned(user):
    weights = max((user.store / "blobs").iterdir(), key=lambda blob: blob.stat().st_size)
    with weights.open("rb"):
        assert user.json(*user.study("--trials", 1))["trials"]


def test_a_file_that_a_scanner_holds_is_replaced_once_it_lets_go(tuned):
    (target := tuned.folder / "held.env").write_text("old")
    with target.open():
        export = tuned.start("export", "--format", "env", "-o", target, "--force")
        wait_until(lambda: list(tuned.folder.glob(".held.env.*")))
        time.sleep(1)
    ended(export)
    assert target.read_text() == "OLLAMA_NUM_PARALLEL=1\n"


def test_the_closed_apps_folder_and_context_are_used_and_its_steps_shown(user):
    database = user.folder / "Ollama" / "db.sqlite"
    database.parent.mkdir()
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("CREATE TABLE settings (models TEXT, context_length INTEGER)")
        connection.execute("INSERT INTO settings VALUES (?, 8192)", [str(user.store)])
    user.variables |= {"OLLAMA_MODELS": str(user.folder / "temp"), "OLLAMA_NUM_PARALLEL": "16"}
    (user.folder / "space.yaml").write_text("num_parallel: [1]\n")
    printed, said = user.tune(*user.study("--space", "space.yaml", "--trials", 2))
    assert "from the desktop app: OLLAMA_CONTEXT_LENGTH=8192" in said
    for value in (1, 16):
        assert f"SetEnvironmentVariable('OLLAMA_NUM_PARALLEL', '{value}', 'User')" in printed
    assert list(database.parent.iterdir()) == [database]


def test_amd_cards_are_divided_by_the_variable_that_windows_reads(user):
    script = "from tuner.knobs import KNOBS; print(KNOBS['rocm_gpus'].variable)"
    said = subprocess.check_output([sys.executable, "-c", script], cwd=user.folder, text=True)
    assert said.strip() == "HIP_VISIBLE_DEVICES"


def test_a_check_reads_the_answer_through_cmd(user):
    (user.folder / "check.py").write_text(
        "import sys\nopen('seen', 'wb').write(sys.stdin.buffer.read())"
    )
    user.tune(*user.study("--trials", 1, "--check", f'"{sys.executable}" "check.py"'))
    assert (user.folder / "seen").read_bytes()
