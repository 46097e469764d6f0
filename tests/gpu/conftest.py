import shutil
import subprocess
from pathlib import Path

import filelock
import pytest

from tests import standin
from tests.support import real
from tuner.core.progress import Progress
from tuner.ollama import conda


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    compiler = shutil.which("cc")
    if not compiler:
        real.DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(real.DOWNLOADS / "lock"):
            compiler = conda.install("gcc", real.DOWNLOADS / "gcc", Progress()).with_name("gcc")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(standin.__file__).with_name("nvml.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def gpus(nvml_library, tmp_path, monkeypatch):
    """The folder that says what NVML shows to programs that are started from here on."""
    folder = tmp_path / "standin" / "gpus"
    folder.mkdir(parents=True, exist_ok=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library.parent))
    monkeypatch.setenv("STANDIN_GPUS", str(folder))
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS"):
        monkeypatch.delenv(name, raising=False)
    return folder
