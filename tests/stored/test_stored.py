"""Real studies that releases have stored, each beside what `tune show --json` said of it then."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.real import cli, cli_json
from tuner.cli.export import FORMATS
from tuner.storage.schema import FORMAT

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
STUDIES = sorted(HERE.glob("format-*/*.json"))


def known_then(now, then):
    """A later release may add keys."""
    if isinstance(then, dict):
        return {key: known_then(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [known_then(*pair) for pair in zip(now, then, strict=True)]
    return pytest.approx(now) if isinstance(then, float) else now


@pytest.fixture(params=STUDIES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def then(request):
    shutil.copy(request.param.with_name("studies.db"), "studies.db")
    return json.loads(request.param.read_text(encoding="utf-8"))


def test_each_format_has_a_study():
    assert {path.parent.name for path in STUDIES} == {f"format-{n + 1}" for n in range(FORMAT)}


def test_it_opens_whole(then):
    assert known_then(cli_json("show", then["study"]), then) == then
    assert then["study"] in cli("list").stdout
    cli("report", then["study"], "-o", "report.html")
    assert f"{then['speedup']['ratio']:.2f}×" in Path("report.html").read_text(encoding="utf-8")


def test_its_winner_exports_in_every_form(then):
    texts = {form: cli("export", then["study"], "--format", form).stdout for form in FORMATS}
    exported = json.loads(texts["json"])
    assert exported["config"] == then["winner"]["config"]
    assert exported["parameters"] or exported["variables"]
    for name, value in exported["parameters"].items():
        assert f"PARAMETER {name} {value}\n" in texts["modelfile"] and name in texts["python"]
    for name in exported["variables"]:
        assert all(name in texts[f] for f in ("env", "systemd", "compose", "launchd", "powershell"))
    assert len(texts["csv"].splitlines()) == 1 + len(then["trials"])
