"""Each format, read back by the program that it is meant for."""

import csv
import io
import json
import os
import plistlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.handover.invented import AWKWARD, MACHINE, invent
from tests.support.programs import systemd_analyze
from tuner.cli.export import FORMATS
from tuner.core.outcome import Outcome, Status
from tuner.hardware.gpu import Gpu
from tuner.workload.reading import load_workload

pytestmark = pytest.mark.slow

VARIABLES = {
    "OLLAMA_NUM_PARALLEL": "2",
    "OLLAMA_FLASH_ATTENTION": "0",
    "LLAMA_ARG_ODD": AWKWARD,
    "LLAMA_ARG_NUMBER": "1e3",
}
SHOW_VARIABLES = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


@pytest.fixture
def awkward_study():
    changes = {"num_batch": 64, "flash_attention": False}
    invent(
        changes | {"env.LLAMA_ARG_ODD": AWKWARD, "env.LLAMA_ARG_NUMBER": "1e3"},
        name=AWKWARD,
        model=f"coding: rot13 {AWKWARD}\nExecStartPre=/bin/touch ran\r\nFROM other",
        settings={"OLLAMA_NUM_PARALLEL": "2", "LLAMA_ARG_LINES": "a\nINJECTED=1"},
        machine=replace(MACHINE, gpus=[Gpu("GPU-1", "Some GPU", 2**33)], driver="580"),
        others=[({"num_batch": 32}, Outcome(Status.CRASHED, '=HYPERLINK("x"),\n"y"'))],
    )
    yield
    assert not Path("ran").exists()


def output(*command, **settings):
    return subprocess.run(command, capture_output=True, text=True, check=True, **settings)


def ours(variables):
    names = [*VARIABLES, "LLAMA_ARG_LINES", "INJECTED"]
    return {name: variables[name] for name in names if name in variables}


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "csv"])
def test_each_format_says_how_to_install_and_undo_it(tune, awkward_study, form):
    said = tune("export", "--format", form).output.lower()
    assert "install" in said and "undo" in said and "affect every model" in said


def test_env_is_plain_lines(tune):
    invent({"flash_attention": False}, settings={"OLLAMA_NUM_PARALLEL": "2"})
    text = tune("export", "--format", "env").stdout
    assert text == "OLLAMA_NUM_PARALLEL=2\nOLLAMA_FLASH_ATTENTION=0\n"


def test_a_shell_reads_env_as_text_and_what_is_left_out_is_named(tune, awkward_study):
    ended = tune("export", "--format", "env", "-o", "ollama.env")
    shown = output("sh", "-c", 'set -a; . ./ollama.env; exec "$@"', "sh", *SHOW_VARIABLES)
    assert ours(json.loads(shown.stdout)) == VARIABLES
    assert "'LLAMA_ARG_LINES' is left out" in ended.stderr


@pytest.mark.external
def test_systemd_reads_the_drop_in(tune, awkward_study):
    Path("ollama.service").write_text("[Service]\nExecStart=/bin/true\nEnvironment=KEPT=1\n")
    tune("export", "--format", "systemd", "-o", "ollama.service.d/tuned.conf")
    verify = (*systemd_analyze(), "verify", "./ollama.service")
    assert "tuned.conf" not in output(*verify).stderr
    dump = output(*verify, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}).stdout
    lines = [line.strip() for line in dump.splitlines()]
    read = [line.removeprefix("Environment: ") for line in lines if line.startswith("Environment:")]
    assert read == ["KEPT=1", *(f"{name}={value}" for name, value in VARIABLES.items())]
    assert "ExecStartPre" not in dump


def test_compose_reads_the_file(tune, awkward_study, conda_prefix):
    tune("export", "--format", "compose", "-o", "compose.yaml")
    program = next(p for p in conda_prefix("docker-compose").rglob("docker-compose") if p.is_file())
    ended = output(program, "-p", "test", "config", "--format", "json")
    service = json.loads(ended.stdout)["services"]["ollama"]
    # `config` prints a file that can be read again, so it doubles each dollar that is text.
    assert {n: v.replace("$$", "$") for n, v in service["environment"].items()} == VARIABLES
    assert service["image"] == "ollama/ollama:0.24.0"
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert ended.stderr == ""


def test_the_launchd_agent_passes_each_value_to_launchctl(tune, awkward_study, tmp_path):
    agent = plistlib.loads(tune("export", "--format", "launchd").stdout_bytes)
    Path("launchctl").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    Path("launchctl").chmod(0o755)
    calls = output(*agent["ProgramArguments"], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}).stdout
    assert calls.splitlines() == [word for pair in VARIABLES.items() for word in ("setenv", *pair)]
    assert agent["RunAtLoad"] is True


def test_powershell_sets_the_variables_and_puts_them_back(tune, awkward_study, powershell):
    tune("export", "--format", "powershell", "-o", "tuned.ps1")
    assert Path("tuned.ps1").read_bytes().isascii()
    show = "[Environment]::GetEnvironmentVariables() | ConvertTo-Json -Compress"
    shown = powershell(f"./tuned.ps1; {show}; ./tuned.ps1 -Undo; {show}")
    tuned, undone = (ours(json.loads(line)) for line in shown.splitlines())
    assert (tuned, undone) == (VARIABLES, {"OLLAMA_NUM_PARALLEL": "2"})


def test_the_python_call_runs_with_the_winners_options(tune, server):
    odd = {"num_predict": 4, "stop": [AWKWARD + "\n"]}
    invent({"num_ctx": 768}, model=f"coding: rot13\n{AWKWARD}", client_options=odd)
    assert "a plain prompt" in tune("export", "--format", "python", "-o", "call.py").stderr
    ended = output(sys.executable, "call.py", env=os.environ | {"OLLAMA_HOST": server.host})
    assert ended.stdout.strip()
    assert [m["context_length"] for m in server.http.get("/api/ps").json()["models"]] == [768]
    server.run("stop", "smol:f16")


SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CHAT = [{"role": "system", "content": AWKWARD}, {"role": "user", "content": "Is it so?"}]


def study_of(body):
    Path("requests.jsonl").write_text(json.dumps(body))
    sources = load_workload(None, ["requests.jsonl"], {}, None, None).sources()
    invent({"num_batch": 64}, prompts=sources)


def test_the_python_call_is_the_users_own_chat_with_its_schema_and_options(tune, server):
    study_of({"messages": CHAT, "format": SCHEMA, "options": {"temperature": 0, "top_k": 7}})
    tune("export", "--format", "python", "-o", "call.py")
    script = "import json, runpy; print(json.dumps(runpy.run_path('call.py')['request']))"
    variables = os.environ | {"OLLAMA_HOST": server.host}
    *answer, sent = output(sys.executable, "-c", script, "Why?", env=variables).stdout.splitlines()
    assert json.loads("".join(answer)).keys() == {"ok"}
    assert json.loads(sent)["messages"] == [CHAT[0], {"role": "user", "content": "Why?"}]
    assert json.loads(sent)["options"] == {"temperature": 0, "top_k": 7, "num_batch": 64}
    server.run("stop", "smol:f16")


def test_the_python_call_keeps_a_route_that_takes_no_options(tune, server, monkeypatch):
    study_of({"messages": CHAT, "max_tokens": 3})
    server.create("smol-f16-tuned", "FROM smol:f16")
    monkeypatch.setenv("OLLAMA_HOST", server.host)
    tune("export", "--format", "python", "-o", "call.py")
    reply = json.loads(output(sys.executable, "call.py").stdout)
    assert (reply["object"], reply["model"]) == ("chat.completion", "smol-f16-tuned")
    server.run("stop", "smol-f16-tuned")


def test_json_holds_every_value_exactly(tune, awkward_study):
    found = json.loads(tune("export", "--format", "json").stdout)
    assert found["variables"] == VARIABLES | {"LLAMA_ARG_LINES": "a\nINJECTED=1"}
    assert found["parameters"] == {"num_batch": 64}
    assert found["speedup"] == {"ratio": 1.5, "low": 1.4, "high": 1.6}


def test_csv_has_every_trial_and_no_formula(tune, awkward_study):
    rows = list(csv.DictReader(io.StringIO(tune("export", "--format", "csv").stdout)))
    assert [(row["trial"], row["winner"], row["seconds"]) for row in rows] == [
        ("0", "false", "3.0"),
        ("1", "true", "2.0"),
        ("2", "false", ""),
    ]
    assert rows[1]["env.LLAMA_ARG_ODD"] == AWKWARD
    assert rows[2]["reason"] == '\'=HYPERLINK("x"),\n"y"'


def test_another_trial_claims_no_gain(tune, awkward_study):
    text = tune("export", "--trial", 0).stdout
    assert "not the winner" in text and "1.50" not in text and "PARAMETER" not in text
    assert json.loads(tune("export", "--trial", 0, "--format", "json").stdout)["speedup"] is None


@pytest.mark.parametrize(("trial", "words"), [(2, "was not measured"), (9, "has no trial 9")])
def test_a_trial_without_a_time_is_refused(tune, awkward_study, trial, words):
    assert words in tune("export", "--trial", trial, status=2).stderr


def test_a_file_is_replaced_only_with_force(tune):
    invent({"num_batch": 64})
    Path("Modelfile").write_text("mine")
    assert "--force" in tune("export", "-o", "Modelfile", status=2).stderr
    assert Path("Modelfile").read_text() == "mine"
    tune("export", "-o", "Modelfile", "--force")
    assert Path("Modelfile").read_text().endswith("FROM smol:f16\nPARAMETER num_batch 64\n")


def test_the_storage_is_never_the_output(tune):
    invent({"num_batch": 64})
    assert "holds the studies" in tune("export", "-o", "./studies.db", "--force", status=2).stderr
    assert "Faster" in tune("show").stdout


def test_a_stored_study_that_names_a_card_by_its_place_exports_the_allotted_one(tune):
    own = {"baseline": {"gpus": "2,3"}, "settings": {"CUDA_VISIBLE_DEVICES": "2,3"}}
    invent({"gpus": "0"}, gpu_ids=["0", "1"], **own)
    assert tune("export", "--format", "env").stdout == "CUDA_VISIBLE_DEVICES=2\n"
