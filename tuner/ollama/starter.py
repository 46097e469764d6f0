"""A small model from Hugging Face, for a machine that has none."""

import shutil
from pathlib import Path

import httpx

from tuner.core.errors import TunerError, extra_needed
from tuner.core.files import require_disk
from tuner.core.progress import Progress
from tuner.ollama import conda
from tuner.ollama.address import BAD_PROXY
from tuner.ollama.model import Model, Name
from tuner.ollama.workshop import Workshop, cached_name

REPOSITORIES = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
FILES = (
    *("config.json", "generation_config.json", "special_tokens_map.json"),
    *("tokenizer.json", "tokenizer_config.json", "model.safetensors"),
)


def starter_model(workshop: Workshop) -> Model:
    names = {repo: cached_name("starter", repo.split("/")[1], "f16") for repo in REPOSITORIES}
    for name in names.values():
        if (model := workshop.kept(name)) and not model.runs_on_mlx:
            return model
    failure = None
    for repository, name in names.items():
        folder = workshop.scratch / name.model
        try:
            download(repository, folder, workshop.progress)
            return _converted(folder, name, workshop)
        except (OSError, httpx.HTTPError, *BAD_PROXY) as error:
            failure = error
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    raise TunerError(
        f"Ollama has no models here, and fetching one from Hugging Face failed: {failure}\n"
        "Get one with `ollama pull`, or give --model a GGUF file."
    )


def _converted(folder: Path, name: Name, workshop: Workshop) -> Model:
    """The newest Ollama imports safetensors for MLX alone, so an older one makes the GGUF."""
    model = workshop.imported([("FROM", folder)], name)
    if not model.runs_on_mlx:
        return model
    workshop.store.remove(name)
    return workshop.using(conda.converter(workshop.progress)).imported([("FROM", folder)], name)


def download(repository: str, folder: Path, progress: Progress) -> None:
    try:
        import huggingface_hub as hub
    except ImportError:
        what = "Ollama has no model here. Get one with `ollama pull`. Fetching a small one instead"
        raise extra_needed(what, "demo") from None

    session = hub.get_session()
    urls = {name: hub.hf_hub_url(repository, name) for name in FILES}
    size = sum(hub.get_hf_file_metadata(url, token=False).size or 0 for url in urls.values())
    require_disk(folder, size, f"Downloading {repository}")
    folder.mkdir(parents=True, exist_ok=True)
    received = 0
    with progress.download(f"{repository} from Hugging Face", size) as arrived:
        for name, url in urls.items():
            with (
                session.stream("GET", url, follow_redirects=True, timeout=60) as response,
                (folder / name).open("wb") as file,
            ):
                for block in response.raise_for_status().iter_bytes(1 << 20):
                    received += file.write(block)
                    arrived(received)
