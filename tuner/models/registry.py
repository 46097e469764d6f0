"""Other quantizations of a model in its registry. Registries list no tags, so they are guessed."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import httpx

from tuner.core.quantization import canonical, without_type
from tuner.ollama.address import BAD_PROXY, is_loopback
from tuner.ollama.model import Model, Name
from tuner.ollama.store import MANIFEST_TYPE


@dataclass(frozen=True)
class Offer:
    name: Name
    quantization: str
    size: int


def find_offers(model: Model, name: Name, kinds: Iterable[str]) -> list[Offer]:
    local = is_loopback(name.host.partition(":")[0])
    url = f"{'http' if local else 'https'}://{name.host}/v2/{name.namespace}/{name.model}/"
    offers = []
    with (
        suppress(httpx.HTTPError, KeyError, TypeError, *BAD_PROXY),  # tuning needs no registry
        httpx.Client(base_url=url, timeout=5, follow_redirects=True, trust_env=not local) as http,
    ):
        for kind in kinds:
            sizes = ((tag, _size(http, tag, model, kind)) for tag in _tags(model, name, kind))
            if found := next((pair for pair in sizes if pair[1]), None):
                offers.append(Offer(replace(name, tag=found[0]), kind, found[1]))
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


def _size(http: httpx.Client, tag: str, model: Model, kind: str) -> int:
    """The download's size, or 0 where the tag is missing or plainly another model."""
    response = http.get(f"manifests/{tag}", headers={"Accept": MANIFEST_TYPE})
    if response.status_code != 200:
        return 0
    manifest = response.json()
    config = http.get(f"blobs/{manifest['config']['digest']}").json()
    alike = all(config.get(key) == model.config.get(key) for key in ("model_family", "model_type"))
    if not alike or canonical(config.get("file_type", "")) != kind:
        return 0
    return sum(int(layer["size"]) for layer in manifest["layers"])
