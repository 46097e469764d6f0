"""Logs and replies of real Ollama builds. README.md says what each is."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent
LOGS = sorted(f"{path.parent.name}/{path.stem}" for path in FOLDER.glob("*/*.log"))


def log(name):
    return (FOLDER / f"{name}.log").read_text(encoding="utf-8")


def replies(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
