"""Each command, on the stand-in."""

import csv
import io
import json
import plistlib
import re
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from tests import standin
from tests.systems.user import PROMPT, files_in, is_listening, wait_until
from tuner.ollama.process import free_port

VARIABLE = "OLLAMA_NUM_PARALLEL"


def test_a_study_finds_the_gain_and_leaves_nothing_behind(tuned):
    result = tuned.result
    assert result["verdict"] == "faster" and result["speedup"]["low"] > 1.02
    assert Path(result["out"], "ollama.env").read_text() == f"{VARIABLE}=1\n"
    assert not tuned.processes() and not files_in(
        tuned.folder / "cache" / "tuner-cache" / "scratch"
    )


def test_the_steps_are_for_this_systems_shell(tuned):
    shown = tuned.tune("show")[0]
    line = f"$env:{VARIABLE} = '1'" if sys.platform == "win32" else f"{VARIABLE}=1 ollama serve"
    assert line in shown and "systemctl" not in shown and "To undo" in shown


def test_cleaning_keeps_the_study_in_the_list(tuned):
    tuned.tune("clean")
    assert tuned.result["study"] in tuned.tune("list")[0]


def test_verify_finds_the_gain_again(tuned):
    shown = tuned.tune("verify", "--ollama", tuned.program)[0]
    assert shown.strip().startswith("Your server doesn't answer") and "the gain holds" in shown


READERS = {
    "modelfile": lambda text: "FROM llama3.1:8b" in text.splitlines(),
    "env": lambda text: text == f"{VARIABLE}=1\n",
    "systemd": lambda text: text.endswith(f'Environment="{VARIABLE}=1"\n'),
    "snap": lambda text: "num-parallel=1" in text,
    "homebrew": lambda text: text.endswith(f"\n{VARIABLE}=1\n"),
    "compose": lambda text: yaml.safe_load(text)["services"]["ollama"]["environment"][VARIABLE],
    "launchd": lambda text: plistlib.loads(text.encode())["ProgramArguments"][-1] == "1",
    "powershell": lambda text: text.isascii() and f"'{VARIABLE}' = '1'" in text,
    "python": lambda text: PROMPT in compile(text, "call.py", "exec").co_consts,
    "json": lambda text: json.loads(text)["variables"] == {VARIABLE: "1"},
    "csv": lambda text: "true" in [row["winner"] for row in csv.DictReader(io.StringIO(text))],
}


def test_no_export_is_missed(tuned):
    offered = re.search(r"--format \[(.*?)\]", tuned.tune("export", "--help")[0], re.DOTALL)[1]
    assert sorted(offered.split("|")) == sorted(READERS)


@pytest.mark.parametrize("form", READERS)
def test_an_export_is_written_for_its_reader(tuned, form):
    tuned.tune("export", "--format", form, "-o", f"~/für {form}")
    assert READERS[form]((tuned.folder / f"für {form}").read_bytes().decode())


def test_the_report_is_one_page(tuned):
    tuned.tune("report", "-o", "Bericht ü.html")
    page = (tuned.folder / "Bericht ü.html").read_text(encoding="utf-8")
    assert "<svg" in page and f"{tuned.result['speedup']['ratio']:.2f}×" in page


def test_the_dashboard_lists_the_study(tuned):
    with tuned.start("dashboard", "--port", port := free_port()) as dashboard:
        try:
            wait_until(lambda: is_listening(f"127.0.0.1:{port}"))
            listed = httpx.get(f"http://127.0.0.1:{port}/api/studies", trust_env=False, timeout=60)
        finally:
            dashboard.kill()
    assert tuned.result["study"] in listed.text


def test_two_workers_share_a_study_and_both_end(user):
    user.program = standin.install(user.standin, "4xh100", standin.NEW, speed=100)
    printed, said = user.tune(*user.study("--workers", 2, "--trials", 4, "--objective", "memory"))
    assert "Study" in printed and "Worker 2 has ended" not in said
    user.require_none_left()


def test_diagnose_finds_the_cause(tuned):
    call = "--model", "llama3.1:8b", "--ollama", tuned.program
    findings = {found["cause"]: found for found in tuned.json("diagnose", *call)["findings"]}
    assert "cpu-spill" in findings and VARIABLE in findings["context-oversized"]["fix"]


@pytest.mark.parametrize("hardware", [(), ("--gpus", "RTX 4090")])
def test_plan_estimates(user, hardware):
    assert "tokens/s" in user.tune("plan", "--model", "llama3.2:1b", *hardware)[0]


def test_a_prompt_arrives_as_it_was_typed(user):
    typed = "$$ %PATH% $PATH ~ *"
    for prompt in (typed, "*"):
        call = "--model", "llama3.1:8b", "--prompt", prompt, "--ollama", user.program
        user.tune(*call, "--trials", 1, "--keep-text", "--answer-tokens", 8)
        assert repr(prompt) in user.tune("export", "--format", "python")[0]
