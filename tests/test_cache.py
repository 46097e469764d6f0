"""The tuner writes and deletes only in a folder that it has made."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests import standin
from tuner.cli import main
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.system import cache
from tuner.system.files import write_bytes

LIKE_OURS = (
    *("scratch/notes/a", "scratch/notes/in-use.lock", "ollama/bin/ollama", "ollama-packages/a"),
    *("converter/a", "converter-packages/a", "commands/a", "tuner.lock", "models/blobs/unused"),
    *("ollama-tuner/models/a", "tuner-cache/scratch/notes/a", "tuner-cache/models/blobs/a"),
)


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", str(tmp_path / "drive"))
    return tmp_path / "drive"


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"The user's {path.name}")
    return path


def state(path):
    """The stand-in's weights are gigabytes of holes, so their start and their time stand in."""
    with path.open("rb") as file:
        facts = path.stat()
        return file.read(2**24), facts.st_size, facts.st_mtime_ns, facts.st_mode


def clean():
    return CliRunner().invoke(main, ["clean", "--json"])


@pytest.mark.slow
def test_a_run_a_kill_and_clean_leave_every_file_of_the_users(place, tmp_path, monkeypatch):
    monkeypatch.setenv(
        "OLLAMA_MODELS", str(standin.stock(place / "models", "llama3.1:8b", "q4_K_M"))
    )
    program = standin.install(tmp_path / "stand-in", "8gb", standin.NEW, speed=100)
    for name in LIKE_OURS:
        put(place / name)
    (place / "tuner-cache-2").mkdir()
    paths = set(place.rglob("*"))
    before = {path: state(path) for path in paths if path.is_file()}
    tune = [sys.executable, "-m", "tuner", "--model", "llama3.1:8b", "--ollama", str(program)]
    tune += ["--prompt", "Explain this. " * 50, "--answer-tokens", "16", "--trials"]

    ran = subprocess.run([*tune, "1"], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    with subprocess.Popen([*tune, "500"], stderr=subprocess.PIPE, text=True) as killed:
        assert any("Resuming" in line for line in killed.stderr)
        killed.kill()
    cleaned = json.loads(clean().stdout)

    assert {path: state(path) for path in before} == before
    ours = place / "tuner-cache-3"
    assert {path for path in place.rglob("*") if not path.is_relative_to(ours)} == paths
    assert [held["what"] for held in cleaned["held"]] == ["files of a run that was killed"]
    assert (cleaned["cache"], cleaned["folder"]) == (str(place), str(ours))
    assert not (ours / "scratch").exists()


def test_a_link_with_the_caches_name_is_passed_over(place, tmp_path):
    theirs = put(tmp_path / "theirs" / "scratch" / "notes" / "a")
    place.mkdir()
    (place / "tuner-cache").symlink_to(tmp_path / "theirs")
    with cache.scratch_folder(Progress(), Deadline()) as scratch:
        assert scratch.is_relative_to(place / "tuner-cache-2")
    assert theirs.exists()


@pytest.mark.parametrize("name", ["models", "models/blobs", "scratch", "scratch/run", "ollama"])
def test_nothing_is_deleted_behind_a_link_in_the_cache(place, tmp_path, name):
    theirs = put(tmp_path / "theirs" / "notes" / "a")
    put(cache.made_cache() / "converter" / "a")
    (link := cache.cache_dir() / name).parent.mkdir(exist_ok=True)
    link.symlink_to(tmp_path / "theirs")
    with pytest.raises(BadInput, match="is a link"), cache.scratch_folder(Progress(), Deadline()):
        pass
    assert "is a link" in clean().stderr and theirs.exists()


def test_a_store_inside_the_cache_is_not_cleaned(place, tmp_path, monkeypatch):
    blob = put(cache.made_cache() / "models" / "blobs" / "a")
    put(cache.cache_dir() / "converter" / "a")
    (tmp_path / "store").symlink_to(blob.parents[1])
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    refused = clean()
    assert refused.exit_code == 2 and "Move the store" in refused.stderr and blob.exists()


def test_tuners_that_start_together_share_one_cache(place):
    for _ in range(20):
        with ThreadPoolExecutor(8) as pool:
            made = set(pool.map(lambda _: cache.made_cache(), range(8)))
        assert made == set(place.iterdir()) == {place / "tuner-cache"}
        shutil.rmtree(place)


def test_a_kill_before_the_mark_leaves_the_name_free(place):
    script = (
        "import pathlib, signal; from tuner.system import cache\n"
        "pathlib.Path.write_bytes = lambda *_: signal.raise_signal(signal.SIGKILL)\n"
        "cache.made_cache()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert cache.made_cache() == place / "tuner-cache"


def test_a_folder_with_an_annexs_name_is_kept(place, tmp_path):
    theirs = put(tmp_path / "ollama-tuner-run" / "a")
    (killed := cache.made_cache() / "scratch" / "run").mkdir(parents=True)
    (killed / "annex").write_bytes(os.fsencode(tmp_path))
    assert clean().exit_code == 0
    assert theirs.exists() and not killed.exists()


def test_another_programs_unfinished_file_is_kept():
    theirs = put(Path(f".report.html.{os.getpid()}.partial"))
    write_bytes(Path("report.html"), b"page")
    assert theirs.exists()
