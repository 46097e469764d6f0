import pytest

from tests.diagnose.tools import Tools


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    return Tools(tmp_path / "bin", monkeypatch)
