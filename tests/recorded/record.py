"""Record a real Ollama: python -m tests.recorded.record OLLAMA MODEL FOLDER SCENE...

Devices come from the environment, as README.md shows.
"""

import json
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.recorded import FOLDER
from tests.support import derived, real
from tuner.core.deadline import Deadline
from tuner.ollama.local_launcher import LocalLauncher
from tuner.ollama.process import ServerProcess
from tuner.ollama.variables import speed_settings

QUANTIZED = {"OLLAMA_KV_CACHE_TYPE": "q8_0", "OLLAMA_FLASH_ATTENTION": "1"}
SPREAD = {"OLLAMA_SCHED_SPREAD": "1"}
DRAFT = {"LLAMA_ARG_SPEC_TYPE": "draft-simple", "LLAMA_ARG_SPEC_DRAFT_MODEL": "WEIGHTS"}
SMALL_LEVERS = {"LLAMA_ARG_SWA_FULL": "1", "LLAMA_ARG_BACKEND_SAMPLING": "1"}


@dataclass
class Scene:
    variables: dict = field(default_factory=dict)
    loads: tuple = ({},)  # the options of each
    derive: object = None
    projector: bool = False  # MODEL is a vision model, with projector.gguf beside it


SCENES = {
    "cpu": Scene(),
    "cpu-tuned": Scene(
        QUANTIZED | {"LLAMA_ARG_SPEC_TYPE": "ngram-mod", "OLLAMA_NUM_PARALLEL": "2"},
        [{"num_ctx": 1024, "num_batch": 256, "num_thread": 1, "use_mmap": True}],
    ),
    "cpu-reloaded": Scene(loads=[{"num_ctx": 512, "num_batch": 64}, {"num_ctx": 8192}]),
    "cpu-sliding-window": Scene(derive=derived.with_sliding_window),
    "failed-load": Scene(QUANTIZED | {"OLLAMA_FLASH_ATTENTION": "0"}),
    "failed-memory": Scene({"OLLAMA_NUM_PARALLEL": "250"}, [{"num_ctx": 8192}]),
    "mlx-missing": Scene(),  # MODEL is a folder of safetensors, on a build that lacks MLX
    "vulkan": Scene(),
    "vulkan-left": Scene(loads=[{"num_gpu": 0}]),
    "vulkan-spilled": Scene({"LLAMA_ARG_FIT_TARGET": "1800"}),
    "vulkan-spilled-experts": Scene({"LLAMA_ARG_FIT_TARGET": "1500"}, derive=derived.with_experts),
    "vulkan-draft": Scene(DRAFT, [{"num_gpu": 20}]),
    "device-projector": Scene(projector=True),
    "device-projector-left": Scene({"LLAMA_ARG_MMPROJ_OFFLOAD": "0"}, projector=True),
    "device-small-levers": Scene(SMALL_LEVERS, derive=derived.with_sliding_window),
    "device-hybrid": Scene(derive=derived.with_convolutions),
    "two-devices": Scene(SPREAD),
    "two-devices-one-used": Scene(),
    "two-devices-main": Scene(loads=[{"main_gpu": 1}]),
    "two-devices-uneven": Scene(SPREAD | {"LLAMA_ARG_TENSOR_SPLIT": "3,1"}),
    "two-devices-row": Scene(SPREAD | {"LLAMA_ARG_SPLIT_MODE": "row"}),
    "two-devices-tensor": Scene(SPREAD | QUANTIZED | {"LLAMA_ARG_SPLIT_MODE": "tensor"}),
    "two-devices-experts": Scene(
        SPREAD | {"LLAMA_ARG_N_CPU_MOE": "10"}, derive=derived.with_experts
    ),
}


def record(program, weights, scene, folder):
    variables = {n: text.replace("WEIGHTS", str(weights)) for n, text in scene.variables.items()}
    file = scene.derive(weights, folder / "derived.gguf") if scene.derive else weights
    projector = f"\nFROM {weights.with_name('projector.gguf')}" * scene.projector
    with ServerProcess(
        LocalLauncher(program), folder / "models", folder / "home", Deadline()
    ) as server:
        server.start({})
        real.UsersServer(server).create("smol", f"FROM {file}{projector}")
        server.stop()
        server.start(speed_settings(os.environ) | variables)
        users, replies = real.UsersServer(server), {}
        for options in scene.loads:
            call = {"model": "smol", "prompt": "Tell a story.", "stream": False}
            call["options"] = options | {"num_predict": 4, "temperature": 0}
            replies["generate"] = users.http.post("/api/generate", json=call).json()
        replies |= {path: users.http.get(f"/api/{path}").json() for path in ("ps", "tags")}
        shown = users.post("/api/show", model="smol")
        replies["show"] = shown | {"tensors": shown.get("tensors", [])[:1]}
        texts = (server.home / "server.log").read_text(), json.dumps(replies, indent=1) + "\n"
    places = {folder: "/data", program.parents[1]: "/usr/local", weights.parent: "/data"}
    places[Path.cwd()] = "/home/user"  # where Ollama also looks for MLX
    for place, plain in places.items():
        texts = [text.replace(str(place), plain) for text in texts]
    return texts


if __name__ == "__main__":
    program, weights = (Path(path).absolute() for path in sys.argv[1:3])
    (target := FOLDER / sys.argv[3]).mkdir(exist_ok=True)
    for name in sys.argv[4:]:
        with tempfile.TemporaryDirectory() as folder:
            log, replies = record(program, weights, SCENES[name], Path(folder))
        (target / f"{name}.log").write_text(log)
        (target / f"{name}.json").write_text(replies)
