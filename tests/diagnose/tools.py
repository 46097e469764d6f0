"""Stand-ins for the system's tools, so that no test asks the real systemd or Docker."""

import json
import os
import shlex

from click.testing import CliRunner

from tuner.cli.diagnose import command


def diagnose_json(*arguments):
    """`tune diagnose --json` in this process, which saves a second of starting up."""
    ended = CliRunner().invoke(command, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(ended.stdout)


class Tools:
    def __init__(self, folder, monkeypatch):
        self.folder = folder
        folder.mkdir()
        for name in ("systemctl", "journalctl", "docker"):
            self.answer(name)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def answer(self, name, **by_first_word):
        """`any` answers whatever the first word is."""
        cases = "".join(
            f"{'*' if word == 'any' else word}) printf %s {shlex.quote(text)}; exit 0;;\n"
            for word, text in by_first_word.items()
        )
        self.script(name, f'case "$1" in\n{cases}esac\nexit 1')

    def script(self, name, body):
        path = self.folder / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path
