"""Models as real Ollama makes them."""

import json
import subprocess

from tuner.ollama.store import Store


def contents(model):
    """All of a model, in a form that is the same however its JSON was spelled."""
    layers = [
        (
            layer.kind,
            json.loads(layer.text()) if layer.kind in ("params", "messages") else layer.digest,
        )
        for layer in model.layers
    ]
    return sorted(layers, key=lambda pair: pair[0])


def created(server, path):
    """What Ollama makes of a file, or None if it refuses."""
    command = [server.server.program, "create", "made", "-f", path]
    ended = subprocess.run(command, env=server.server.environment, capture_output=True)
    return None if ended.returncode else Store(server.store).find("made")
