"""Which cards a study takes on today's Ollama, with NVML's real binding."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import standin
from tests.standin.machines import MACHINES
from tests.support import real

ROOT = Path(__file__).parents[2]
OPEN = """
import json, sys
from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.commands.steps import server_setup as steps
from tuner.servers.read_back_gpus import with_spare
from tuner.workload.reading import load_workload

locked, alone_on = [], steps.alone_on
steps.alone_on = lambda devices, *rest: locked.extend(devices) or alone_on(devices, *rest)
inputs = sys.argv[1], "tiny:1b", load_workload("Hi", [], {}, None, 8), Progress(), Deadline()
with steps.private_ollama(*inputs, share=tuple(map(int, sys.argv[2:]))) as s:
    with s.server.load(s.server.own_config(["num_ctx"])) as loaded:
        (share,) = with_spare(loaded.memory.shares, s.machine.gpus, 0)
        free = {card.uuid: steps.gpu.free_bytes(card) for card in s.machine.gpus}
print(json.dumps({
    "visible": s.server.settings.get("CUDA_VISIBLE_DEVICES"), "locked": locked, "cards": list(free),
    "used": share.id, "spare is NVML's": share.spare_bytes == free.get(share.id),
}))
"""


@pytest.fixture
def opened(gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(standin.stock(tmp_path / "store", "tiny:1b", "f16")))

    def open_on(machine, place=0, workers=1, **variables):
        program = standin.install(gpus.parent, machine, standin.NEW, speed=200)
        command = [sys.executable, "-c", OPEN, program, str(place), str(workers)]
        return json.loads(subprocess.check_output(command, env=os.environ | variables, cwd=ROOT))

    return open_on


@pytest.mark.parametrize("place", [0, 1])
def test_each_worker_takes_and_locks_a_card_of_the_allocation(opened, place):
    uuid = MACHINES["4xh100"].cards[2 + place].uuid
    assert opened("4xh100", place, 2, CUDA_VISIBLE_DEVICES="2,3") == {
        "visible": uuid,
        "locked": [f"GPU {uuid}"],
        "cards": [uuid],
        "used": uuid,
        "spare is NVML's": True,
    }


@pytest.mark.parametrize(("order", "index"), [("FASTEST_FIRST", 1), ("PCI_BUS_ID", 0)])
def test_a_number_means_the_card_that_cuda_takes_it_for(opened, order, index):
    found = opened("pair", CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER=order)
    assert (found["cards"], found["spare is NVML's"]) == (
        [MACHINES["pair"].cards[index].uuid],
        True,
    )


@pytest.mark.quiet
def test_an_export_names_the_allotted_card(opened, gpus, monkeypatch):
    program = standin.install(gpus.parent, "4xh100", standin.NEW, speed=200)
    Path("space.yaml").write_text('gpus: "1"\n')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    call = ["--ollama", program, "--prompt", real.PROMPT]
    result = real.cli_json(*call, "--answer-tokens", 8, "--space", "space.yaml", "--timeout", "6s")
    assert result["trials"][1]["outcome"] == "measured"
    exported = real.cli("export", "--trial", 1, "--format", "env").stdout
    assert exported == f"CUDA_VISIBLE_DEVICES={MACHINES['4xh100'].cards[3].uuid[:12]}\n"
