"""A real model with most of its layers and words taken out. It talks nonsense, but quickly."""

import json
import shutil
from contextlib import contextmanager

KEPT, TOKENS = [0, 1, 2, 11, 28, 29], 8192


def thinned(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    with (source / "model.safetensors").open("rb") as file:
        tensors = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.read()
    tensors.pop("__metadata__", None)
    kept, kept_data = {}, bytearray()
    for name, tensor in tensors.items():
        parts = name.split(".")
        if parts[1] == "layers":
            if int(parts[2]) not in KEPT:
                continue
            parts[2] = str(KEPT.index(int(parts[2])))
        (first, last), (rows, *rest) = tensor["data_offsets"], tensor["shape"]
        fewer = TOKENS if parts[1] == "embed_tokens" else rows
        start = len(kept_data)
        kept_data += data[first : first + (last - first) * fewer // rows]
        place = {"shape": [fewer, *rest], "data_offsets": [start, len(kept_data)]}
        kept[".".join(parts)] = tensor | place
    header = json.dumps(kept).encode()
    whole = len(header).to_bytes(8, "little") + header + kept_data
    (target / "model.safetensors").write_bytes(whole)
    with _edited(target / "config.json") as config:
        config.update(num_hidden_layers=len(KEPT), vocab_size=TOKENS)
    with _edited(target / "tokenizer.json") as tokenizer:
        model = tokenizer["model"]
        words = {word: number for word, number in model["vocab"].items() if number < TOKENS}
        merges = [merge for merge in model["merges"] if merge.replace(" ", "") in words]
        model.update(vocab=words, merges=merges)
    return target


@contextmanager
def _edited(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))
