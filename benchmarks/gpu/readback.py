"""Set each placement knob on this machine's devices, and print what was read back.

    python -m benchmarks.gpu.readback MODEL [OLLAMA]

It needs two devices. The runner's own lines are printed too, to compare with.
"""

import re
import sys

from tuner.commands.steps.server_setup import private_ollama
from tuner.core.deadline import Deadline
from tuner.core.outcome import TrialFailed
from tuner.core.progress import Progress
from tuner.core.values import Config
from tuner.knobs import config as configs
from tuner.servers.private import PrivateServer
from tuner.servers.read_back import ignored_knobs
from tuner.workload.reading import load_workload

SPREAD: Config = {"sched_spread": True}
CHANGES: list[Config] = [
    {},
    {"num_gpu": 0},
    {"num_gpu": 10},
    {"main_gpu": 0},
    {"main_gpu": 1},
    SPREAD,
    SPREAD | {"tensor_split": "3,1"},
    SPREAD | {"tensor_split": "1,3"},
    {"tensor_split": "1,3"},  # Ollama overrules this where the model fits one device
    SPREAD | {"split_mode": "tensor", "flash_attention": True},
    SPREAD | {"split_mode": "row"},
    {"cpu_moe_layers": 10},
    SPREAD | {"cpu_moe_layers": 20},
]


def show(server: PrivateServer, own: Config, changes: Config) -> None:
    print(f"\nAsked: {configs.describe(changes) or 'nothing'}")
    try:
        with server.load(own | changes) as loaded:
            ran = {name: loaded.effective.get(name, "unknown") for name in changes}
            held = [f"{s.id} {s.weight_bytes / 2**20:.0f} MiB" for s in loaded.memory.shares]
            print(f"Read:  {configs.describe(ran)}; weights on {', '.join(held) or 'the CPU'}")
            if ignored := ignored_knobs(loaded, own):
                print(f"       ignored: {', '.join(ignored)}")
            log = server.process.log().rpartition("loading model tensors")[2]
            print("Log:  ", "; ".join(re.findall(r"offloaded \S+|\S+ model buffer .*", log)))
    except TrialFailed as failure:
        print(f"Failed ({failure.status}): {str(failure).splitlines()[0]}")


if __name__ == "__main__":
    model, program = [*sys.argv[1:], None][:2]
    workload = load_workload("Hi", [], {"num_ctx": 2048}, None, 8)
    with private_ollama(program, model, workload, Progress(), Deadline()) as setup:
        own = setup.server.own_config([name for changes in CHANGES for name in changes])
        for changes in CHANGES:
            show(setup.server, own, changes)
