"""Each way to install, outside the checkout, with the oldest dependencies that are declared."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests import standin
from tests.support.postgres import postgres

pytestmark = pytest.mark.external
ROOT = Path(__file__).parents[1]


def run(*command, **options):
    ended = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a repository, its wheel and sdist, and an environment that has their dependencies."""
    folder, uv = tmp_path_factory.mktemp("packages"), find_uv_bin()
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "tuned", "dist")
    shutil.copytree(ROOT, folder / "repository", ignore=unwanted)
    git = ["git", "-C", folder / "repository", "-c", "user.name=a", "-c", "user.email=a@b"]
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run(*git, *step)
    run(uv, "build", "--python", sys.executable, "--out-dir", folder, folder / "repository")
    run(uv, "venv", "--python", sys.executable, folder / "venv")
    oldest = "--resolution", "lowest-direct", "--extra", "postgres"
    install(folder, *oldest, "-r", folder / "repository" / "pyproject.toml")
    return folder


def install(folder, *what):
    run(find_uv_bin(), "pip", "install", "--python", folder / "venv", *what)


@pytest.mark.parametrize("way", ["*.whl", "*.tar.gz", "git"])
@pytest.mark.slow
def test_an_installed_copy_runs_the_main_job(folder, way, tmp_path, monkeypatch):
    source = f"git+{(folder / 'repository').as_uri()}" if way == "git" else next(folder.glob(way))
    install(folder, "--reinstall-package", "ollama-tuner", source)
    store = standin.stock(tmp_path / "store", "tiny:1b", "f16", "q8_0")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    tune, program = folder / "venv/bin/tune", standin.install("standin", "cpu", speed=2000)
    trials = 2 if way == "*.whl" else 1  # the others are built into the same wheel
    # Memory is confirmed in the fewest rounds, however busy the machine is.
    profile = "--ollama", program, "--space", "cpu", "--objective", "memory", "--trials", trials
    result = json.loads(run(tune, *profile, "--json"))
    assert result["workload"]["prompt_tokens"] > 400 and len(result["trials"]) >= trials
    assert Path(result["out"], "Modelfile").exists()
    assert next(folder.glob("venv/lib/*/site-packages/ollama_tuner-*/licenses/LICENSE"))
    if way == "git":
        run(tune, "report")
        with postgres() as server:
            run(tune, *profile, "--storage", server.url)


def test_what_needs_an_extra_names_it(folder, tmp_path):
    install(folder, next(folder.glob("*.whl")))
    program = standin.install("standin", "cpu")
    command = [folder / "venv/bin/ollama-tune", "--ollama", program]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 1 and 'pip install ".[demo]"' in ended.stderr
