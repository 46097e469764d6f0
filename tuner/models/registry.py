"""Other quantizations of a model in its registry. Registries list no tags, so they are guessed."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import httpx

from tuner.core.quantization import canonical, without_type
from tuner.ollama.address import BAD_PROXY, is_loopback
from tuner.ollama.model import Model, Name
from tuner.ollama.store import GGUF_RUNNERS, LAYER_TYPE, LIST_TYPE, MANIFEST_TYPE

_ODD_ANSWER = ValueError, KeyError, TypeError, AttributeError, httpx.InvalidURL


@dataclass(frozen=True)
class Offer:
    name: Name
    quantization: str
    size: int
    runner: str  # of the GGUF model, where the tag lists one for each runner


def find_offers(model: Model, name: Name, kinds: Iterable[str]) -> list[Offer]:
    local = is_loopback(name.host.partition(":")[0])
    url = f"{'http' if local else 'https'}://{name.host}/v2/{name.namespace}/{name.model}/"
    offers = []
    with (
        suppress(httpx.HTTPError, *BAD_PROXY),  # tuning needs no registry
        httpx.Client(base_url=url, timeout=5, follow_redirects=True, trust_env=not local) as http,
    ):
        for kind in kinds:
            for tag in _tags(model, name, kind):
                # One odd tag says nothing of the others, unlike a registry that can't be reached.
                with suppress(*_ODD_ANSWER, httpx.TooManyRedirects, httpx.DecodingError):
                    if offer := _offer(http, replace(name, tag=tag), model, kind):
                        offers.append(offer)
                        break
    return offers


def _tags(model: Model, name: Name, kind: str) -> list[str]:
    stem = without_type(name.tag)
    if stem == "latest":
        stem = str(model.header.metadata.get("general.size_label", "")).lower()
    # A short tag such as `8b` is by convention an alias of the instruction-tuned model.
    is_alias = without_type(name.tag) == name.tag
    stems = [f"{stem}-instruct", f"{stem}-it", stem] if stem and is_alias else [stem]
    spelling = "fp16" if kind == "f16" else kind
    return [f"{stem}-{spelling}".lstrip("-") for stem in stems] + ([] if stem else [kind])


def _offer(http: httpx.Client, name: Name, model: Model, kind: str) -> Offer | None:
    """None where the tag is missing, has no GGUF weights or is plainly another model."""
    accepted = {"Accept": f"{MANIFEST_TYPE}, {LIST_TYPE}"}
    response = http.get(f"manifests/{name.tag}", headers=accepted)
    if response.status_code != 200:
        return None
    manifest, runner = response.json(), ""
    if "manifests" in manifest:
        children = {child.get("runner"): child for child in manifest["manifests"]}
        runner = next((runner for runner in GGUF_RUNNERS if runner in children), "")
        if not runner:
            return None
        manifest = http.get(f"blobs/{children[runner]['digest']}").json()
    layers = manifest["layers"]
    if not any(layer["mediaType"] == f"{LAYER_TYPE}model" for layer in layers):
        return None
    config = http.get(f"blobs/{manifest['config']['digest']}").json()
    alike = all(config.get(key) == model.config.get(key) for key in ("model_family", "model_type"))
    if not alike or canonical(config.get("file_type", "")) != kind:
        return None
    return Offer(name, kind, sum(int(layer["size"]) for layer in layers), runner)
