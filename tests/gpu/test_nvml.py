"""The real binding, on a stand-in library. It checks our calls, not a driver's behaviour."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CARDS = """\
GPU-aaaa1111 24000 500 0 NVIDIA GeForce RTX 4090
GPU-bbbb2222 81559 0 1 NVIDIA H100 PCIe
MIG-cccc3333 40000 10 2 NVIDIA H100 PCIe MIG 3g.40gb
MIG-dddd4444 20000 10 2 NVIDIA H100 PCIe MIG 2g.20gb
GPU-eeee5555 0 0 4 NVIDIA GB10
"""
WATCH = """
import os, time, pathlib
from tuner.hardware.resource_monitor import ResourceMonitor
own, spans = pathlib.Path(os.environ["STANDIN_GPUS"], str(os.getpid())), {}
own.write_text("0 1000 0 0 0")
with ResourceMonitor([], gpu.visible_gpus()) as watch:
    for phase, line in (("prompt", "0 9000 80 400 4"), ("answer", "0 7000 20 100 0")):
        own.with_name("draft").write_text(line)
        own.with_name("draft").replace(own)
        started, seen = time.monotonic(), next(iter(watch._readings.values()))
        while sum(at > started for at, _ in seen) < 2:
            time.sleep(0.01)
        spans[phase] = [(started, time.monotonic())]
answer = [[asdict(use) for use in watch.gpu_use(spans)], watch.other_gpu_load]
"""


def run(code, **variables):
    """In a process of its own, since a library stays loaded."""
    start = "import json\nfrom dataclasses import asdict\nfrom tuner.hardware import gpu\n"
    command = [sys.executable, "-c", f"{start}{code}\nprint(json.dumps(answer))"]
    return json.loads(subprocess.check_output(command, env=os.environ | variables, cwd=ROOT))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "acde"),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, "ea"),
        ({"CUDA_VISIBLE_DEVICES": "MIG-dddd4444"}, "d"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-cccc,GPU-aa"}, "ca"),
        ({"CUDA_VISIBLE_DEVICES": "0,7,2"}, "a"),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, ""),
        ({"CUDA_VISIBLE_DEVICES": ""}, ""),
        ({"SLURM_JOB_GPUS": "2"}, "e"),
        ({"SLURM_JOB_GPUS": "0,2", "SLURM_STEP_GPUS": "0"}, "a"),
        ({"SLURM_JOB_GPUS": "4,5,6"}, "acde"),  # Slurm has hidden the node's other cards
    ],
)
def test_only_allotted_gpus_are_seen(gpus, variables, expected):
    (gpus / "cards").write_text(CARDS)
    assert run("answer = ''.join(g.uuid[4] for g in gpu.visible_gpus())", **variables) == expected


def test_readings_by_phase_with_none_for_what_a_card_lacks(gpus):
    (gpus / "cards").write_text(CARDS)
    (gpus / str(os.getpid())).write_text("0 2000 15 0 0")
    (card, mig, _, unified), others = run(WATCH)
    prompt, answer = card["phases"]["prompt"], card["phases"]["answer"]
    assert (prompt["mean_utilisation"], answer["mean_utilisation"]) == (0.95, 0.35)
    assert (prompt["mean_watts"], answer["mean_watts"]) == (420, 120)
    assert (prompt["throttled"], answer["throttled"]) == (["power"], [])
    assert (card["peak_memory_bytes"], answer["peak_memory_bytes"]) == (11500 << 20, 9500 << 20)
    assert (card["other_processes"], card["other_memory_bytes"], others) == (1, 2000 << 20, 0.15)
    assert (mig["peak_memory_bytes"], mig["mean_utilisation"]) == (10 << 20, None)
    assert {v for k, v in unified.items() if k not in ("uuid", "phases")} == {None}


def test_wsls_garbage_is_no_reading(gpus):
    (gpus / "cards").write_bytes(b"GPU-aaaa1111 24000 500 0 \xf8\x95\xa0\x81\n")
    (gpus / str(os.getpid())).write_text("0 2000 1500 0 0")
    code = "(card,) = gpu.visible_gpus()\nanswer = card.name, gpu.read(card).utilisation"
    assert run(code) == ["NVIDIA GPU", None]
