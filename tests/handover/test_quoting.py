"""Quoted text, read back by the program that it is quoted for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import systemd_analyze
from tuner.system import quoting

TEXTS = [
    "plain",
    "two words",
    "it's",
    "it\u2019s \u2018curly\u201b",
    'a "b" \\ c\\',
    "$HOME `id` $(id); %h 100%",
    "要約 😀",
    "two\nlines",
]
SHOW_ARGUMENTS = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]


def output(command, **settings):
    return subprocess.run(command, capture_output=True, text=True, check=True, **settings).stdout


def test_a_shell_reads_each_word_back():
    words = [*SHOW_ARGUMENTS, *TEXTS, ""]
    for line in (quoting.terminal_command(words), " ".join(map(quoting.subprocess_word, words))):
        assert json.loads(output(line, shell=True)) == [*TEXTS, ""]


def test_powershell_reads_each_form_back(powershell):
    forms = [
        " ".join(map(quoting.powershell_word, TEXTS)),
        " ".join(map(quoting.powershell_string, TEXTS)),
        " ".join(f"({quoting.powershell_ascii_string(text)})" for text in TEXTS),
    ]
    assert forms[-1].isascii()
    lines = ["function Show { ConvertTo-Json -Compress $args }", *(f"Show {f}" for f in forms)]
    Path("show.ps1").write_text("\n".join(lines), encoding="utf-8")
    shown = powershell("./show.ps1")
    assert [json.loads(line) for line in shown.splitlines()] == [TEXTS] * len(forms)


@pytest.mark.external
def test_systemd_reads_each_value_back():
    lines = [quoting.systemd_environment(f"V{n}", text) for n, text in enumerate(TEXTS)]
    unit = "\n".join(["[Service]", "ExecStart=/bin/true", *lines])
    Path("quoted.service").write_text(unit, encoding="utf-8")
    verify = [*systemd_analyze(), "verify", "./quoted.service"]
    dump = output(verify, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"})
    for n, text in enumerate(TEXTS):
        assert f"Environment: V{n}={text}\n" in dump
