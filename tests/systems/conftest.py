import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.systems.user import User

collect_ignore = [] if sys.platform == "win32" else ["test_windows.py"]


@contextmanager
def new_user(folder):
    user = User(folder)
    yield user
    for process in user.processes():  # of a test that failed
        with suppress(psutil.Error):
            process.kill()


@pytest.fixture
def user(tmp_path):
    with new_user(tmp_path) as made:
        yield made


@pytest.fixture(scope="session")
def tuned(tmp_path_factory):
    """A user whose server has too many slots for its GPU, with the result of their study."""
    with new_user(tmp_path_factory.mktemp("tuned")) as made:
        made.variables["OLLAMA_NUM_PARALLEL"] = "16"
        (made.folder / "space.yaml").write_text("num_parallel: [1]\n")
        made.result = made.json(*made.study("--space", "space.yaml", "--trials", 2))
        yield made
