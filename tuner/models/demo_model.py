"""A small model from Hugging Face, for a machine that has none."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tuner.core.errors import TunerError, extra_needed
from tuner.core.progress import Progress
from tuner.models.builder import ModelBuilder, cached_name
from tuner.ollama import conda
from tuner.ollama.model import Model, Name
from tuner.system.files import require_disk
from tuner.system.processes import guarded

REPOSITORIES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
FILES = (
    *("config.json", "generation_config.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "model.safetensors"),
)
POLL_SECONDS = 0.5


def get_demo_model(builder: ModelBuilder) -> Model:
    names = {repo: cached_name("starter", repo.split("/")[1], "f16") for repo in REPOSITORIES}
    for name in names.values():
        if (model := builder.kept(name)) and not model.runs_on_mlx:
            return model
    failure = None
    for repository, name in names.items():
        folder = builder.scratch / name.model
        try:
            download(repository, folder, builder.progress)
            return _converted(folder, name, builder)
        except OSError as error:
            failure = error
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    raise TunerError(
        f"Ollama has no models here, and fetching one from Hugging Face failed: {failure}\n"
        "Get one with `ollama pull`, or give --model a GGUF file."
    )


def _converted(folder: Path, name: Name, builder: ModelBuilder) -> Model:
    """The newest Ollama imports safetensors for MLX alone, so an older one makes the GGUF."""
    model = builder.imported([("FROM", folder)], name)
    if not model.runs_on_mlx:
        return model
    builder.store.remove(name)
    return builder.using(conda.converter(builder.progress)).imported([("FROM", folder)], name)


def download(repository: str, folder: Path, progress: Progress) -> None:
    """Raises OSError where the files can't be fetched."""
    if not importlib.util.find_spec("huggingface_hub"):
        what = "Ollama has no model here. Get one with `ollama pull`. Fetching a small one instead"
        raise extra_needed(what, "demo")
    size = int(_run_hub("size", repository, folder))
    require_disk(folder, size, f"Downloading {repository}")
    with progress.download(f"{repository} from Hugging Face", size) as arrived:

        def report() -> None:
            with suppress(FileNotFoundError):  # a finished file is moved into its place
                held = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                arrived(min(held, size))

        _run_hub("download", repository, folder, report)
        arrived(size)
    shutil.rmtree(folder / ".cache", ignore_errors=True)  # the library's notes, for resuming


def _run_hub(
    action: str, repository: str, folder: Path, waiting: Callable[[], None] = lambda: None
) -> str:
    """What `hub_script.py` prints."""
    script = Path(__file__).with_name("hub_script.py")
    command = [sys.executable, "-P", str(script), action, repository, str(folder), *FILES]
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as output:
        private = {
            "HF_HOME": home,
            "HF_HUB_CACHE": home,
            "HF_HUB_DISABLE_XET": "1",  # it has a cache of its own
            "PYTHONIOENCODING": "utf-8",
        }
        environment = os.environ | private
        with guarded(command, env=environment, stdout=output, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                waiting()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
        output.seek(0)
        said = output.read().decode(errors="replace").strip()
    if process.returncode != 0:
        raise OSError(said or f"the download ended with status {process.returncode}")
    return said
