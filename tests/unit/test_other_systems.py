"""What Wine can't show, against each system's documented behaviour."""

import os
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.diagnose.tools import Tools
from tuner.core.outcome import GpuShare
from tuner.hardware import cgroups, cpu, gpu, memory, performance_cores, resource_monitor
from tuner.hardware.resource_monitor import ResourceMonitor
from tuner.ollama import address
from tuner.ollama.devices import selecting_variable
from tuner.servers.read_back_gpus import with_spare
from tuner.system.signals import SLICE_SECONDS, interruptibly

GIB = 2**30


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def test_a_long_wait_is_made_of_short_ones_and_ends_on_time():
    asked = []

    def wait(seconds):
        asked.append(seconds)
        time.sleep(seconds)
        raise TimeoutError

    started = time.monotonic()
    with pytest.raises(TimeoutError):
        interruptibly(wait, 0.6, TimeoutError)
    assert time.monotonic() - started >= 0.6 >= sum(asked) - 0.002 and max(asked) <= SLICE_SECONDS


def test_on_windows_localhost_skips_ipv6_unless_the_server_is_only_there(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        host = f"localhost:{server.getsockname()[1]}"
        assert address.server_url(host).host == "localhost"
        monkeypatch.setattr(address, "sys", SimpleNamespace(platform="win32"))
        assert address.server_url(host).host == "127.0.0.1"
        assert address.server_url(f"https://{host}").host == "localhost"  # for its certificate
    assert address.server_url(host).host == "localhost"


def test_a_sleep_is_seen_by_the_clock_that_stops(monkeypatch):
    clocks = {"awake": 0.0, "day": 0.0}
    monkeypatch.setattr(resource_monitor, "seconds_awake", lambda: clocks["awake"])
    running_on = dict.fromkeys(("time", "monotonic", "perf_counter"), lambda: clocks["day"])
    monkeypatch.setattr(resource_monitor, "time", SimpleNamespace(**running_on))
    for awake, has_slept in ((60, False), (1, True)):
        with ResourceMonitor([], []) as monitor:
            clocks["day"] += 60
            clocks["awake"] += awake
        assert monitor.slept is has_slept


@pytest.mark.slow
def test_a_sample_that_was_frozen_counts_as_disturbed():
    script = (
        "import sys\nfrom tuner.hardware.resource_monitor import ResourceMonitor\n"
        "with ResourceMonitor([], []) as monitor:\n    input('ready\\n')\n"
        "print(monitor._frozen_seconds > 2 and monitor.other_cpu_load > 0.5)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as tuner:
        tuner.stdout.readline()
        time.sleep(0.2)
        os.kill(tuner.pid, signal.SIGSTOP)
        time.sleep(3)
        os.kill(tuner.pid, signal.SIGCONT)
        assert tuner.communicate("\n")[0] == "True\n"


def test_windows_chooses_amd_cards_by_hip():
    variables = {"ROCR_VISIBLE_DEVICES": "0"}
    assert selecting_variable("rocm", variables) == "ROCR_VISIBLE_DEVICES"
    assert selecting_variable("rocm", variables, windows=True) == "HIP_VISIBLE_DEVICES"


@pytest.mark.parametrize(("placed", "spare"), [(7, 0.5), (10, -2.5)])
def test_memory_that_the_driver_lends_is_no_headroom(monkeypatch, placed, spare):
    monkeypatch.setattr(gpu, "free_bytes", lambda card: GIB // 2)
    share = GpuShare("GPU-1", "Card", 5 * GIB, placed * GIB, 7 * GIB)
    (found,) = with_spare([share], [gpu.Gpu("GPU-1", "Card", 8 * GIB)], 0)
    assert found.spare_bytes == spare * GIB


def test_a_containers_limits_bound_memory_and_threads(monkeypatch, tmp_path):
    monkeypatch.setattr(cgroups, "above", lambda pid: [tmp_path / "job", tmp_path])
    files = {"job/memory.max": "max", "memory.max": 400 << 20, "memory.current": 350 << 20}
    cached = f"anon 1\nactive_file {50 << 20}\ninactive_file {100 << 20}"
    write(tmp_path, files | {"memory.stat": cached, "cpu.max": "150000 100000"})
    assert (memory.total_bytes(), memory.available_bytes()) == (400 << 20, 200 << 20)
    assert cpu.threads() == 1


def test_performance_cores_on_linux(monkeypatch, tmp_path):
    monkeypatch.setattr(performance_cores, "DEVICES", tmp_path)
    assert performance_cores.count() == 0
    cores = {f"system/cpu/cpu{n}": size for n, size in enumerate([400, 400, 400, 900, 1024])}
    write(tmp_path, {f"{core}/cpu_capacity": size for core, size in cores.items()})
    siblings = dict(zip(cores, ["0-1", "0-1", "2", "3", "4"], strict=True))
    write(tmp_path, {f"{core}/topology/thread_siblings_list": s for core, s in siblings.items()})
    assert performance_cores.count() == 2
    write(tmp_path, {"cpu_core/cpus": "0-2,4"})
    assert performance_cores.count() == 3


def test_performance_cores_on_a_mac_and_on_windows(monkeypatch):
    monkeypatch.setattr(performance_cores, "sys", SimpleNamespace(platform="darwin"))
    Tools(Path("bin").absolute(), monkeypatch).script("sysctl", "echo 8")
    assert performance_cores.count() == 8
    # SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX: relationship, size, flags and efficiency class.
    records = [struct.pack("<IIBB38x", 0, 48, fast, fast) for fast in [1] * 6 + [0] * 8]
    assert performance_cores.in_windows_records(b"".join(records)) == 6
