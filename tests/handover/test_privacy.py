"""Files that may hold the user's text are for their owner alone."""

import os
import stat
from pathlib import Path

import pytest

from tests.handover.invented import invent
from tuner.core.deadline import Deadline
from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.export.folder import write_folder
from tuner.export.handover import Handover
from tuner.storage.database import Storage
from tuner.system import files
from tuner.system.cache import cache_dir, scratch_folder

CHANGES = {"num_batch": 64}


@pytest.fixture(autouse=True)
def a_umask_that_hides_nothing():
    before = os.umask(0)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_what_is_written_is_private_before_it_gets_its_name(tune, monkeypatch):
    modes = {}

    def move(source, target):
        modes[target.name] = mode(source)
        return source.replace(target)

    monkeypatch.setattr(files, "move", move)
    write_folder(Handover.of(invent(CHANGES)), Path("tuned"), Progress())
    tune("export", "-o", "exported")
    tune("report")
    assert modes.keys() >= {"studies.db", "Modelfile", "ollama.env", "exported", "report.html"}
    assert set(modes.values()) == {0o600}


def test_the_journal_is_private():
    invent(CHANGES)
    with (
        Storage("studies.db").opened(writing=True) as storage,
        storage.database.engine.begin() as connection,
    ):
        connection.exec_driver_sql("UPDATE studies SET study_name = 'other'")
        assert mode("studies.db-journal") == 0o600


@pytest.mark.parametrize(("before", "after"), [(0o600, 0o600), (0o400, 0o400), (0o644, 0o600)])
def test_replacing_a_file_never_loosens_it(tune, before, after):
    invent(CHANGES)
    Path("Modelfile").touch(before)
    tune("export", "-o", "Modelfile", "--force")
    assert mode("Modelfile") == after and "num_batch 64" in Path("Modelfile").read_text()


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o664, 0o660), (0o660, 0o660)])
def test_a_readable_database_is_shut_before_a_write_but_not_to_its_team(before, after):
    invent(CHANGES)
    Path("studies.db").chmod(before)
    with Storage("studies.db").opened():
        assert mode("studies.db") == before
    with Storage("studies.db").opened(writing=True):
        assert mode("studies.db") == after


def test_a_file_that_is_no_database_keeps_its_mode():
    Path("notes.txt").write_text("These are notes. " * 20)
    with pytest.raises(BadInput), Storage("notes.txt").opened(writing=True):
        pass
    assert mode("notes.txt") == 0o666


def test_the_cache_is_private_and_the_users_folder_and_weights_keep_their_modes(monkeypatch):
    monkeypatch.setenv("TUNER_CACHE", "drive")
    Path("drive").mkdir(0o755)
    Path("weights").touch(0o644)
    with scratch_folder(Progress(), Deadline()) as scratch:
        files.link_or_copy(Path("weights"), scratch / "weights")
        assert (mode(cache_dir()), mode(scratch)) == (0o700, 0o700)
    assert (mode("drive"), mode("weights")) == (0o755, 0o644)
