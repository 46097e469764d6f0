import json
import re
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import recorded
from tests.diagnose.logs import DOCKER, MAC, WINDOWS, Log
from tests.diagnose.test_reports import BREW, case_of, faults, found
from tests.diagnose.tools import diagnose_json
from tests.support import real
from tuner.diagnose.case import Case, GpuState, HardwareLimit
from tuner.diagnose.diagnosis import findings_of
from tuner.diagnose.fixes import set_option, set_variables
from tuner.diagnose.proof import unseen
from tuner.measure.live_call import Call
from tuner.ollama.log.history import read_history
from tuner.ollama.service import running_service
from tuner.ollama.service_kind import Kind

GIB = 2**30


def on_a_card(**load):
    return Log([("RTX 4090", 24)]).load(4.6, 0.5, **load)


@pytest.mark.parametrize("version", ["0.5.12", "0.24.0", "0.32.15"])
@pytest.mark.parametrize(
    ("gpus", "weights", "cache", "load"),
    [
        ([], 4.6, 0.5, {"layers": (0, 33)}),
        ([("8 GB", 8, 6.5)], 4.6, 0.5, {}),
        ([("24 GB", 24)], 4.6, 4, {"context": 32768}),
        ([("24 GB", 24), ("8 GB", 8)], 4.6, 0.5, {}),
        ([("H100", 80)], 4.6, 16, {"context": 131072}),
        ([("H100", 80)] * 4, 213, 63, {"context": 131072, "devices": 4}),
    ],
)
def test_a_healthy_server_has_no_fault(version, gpus, weights, cache, load):
    log = Log(gpus, version).load(weights, cache, **load)
    for _ in range(5):
        log.served()
    assert not faults(found(log))
    assert not faults(found(log, variables={"OLLAMA_HOST": "0.0.0.0"}, affinity=8, cores=8))


def test_a_model_that_is_loaded_once_for_each_days_work_is_not_reloading():
    log = Log([("Card", 24)])
    for _ in range(4):
        log.load(4, 0.5).served().served().served().served()
    assert not found(log)


def test_models_that_evict_each_other_are_reloading():
    log = Log([("Card", 24)])
    for blob in "ababa":
        log.load(18, 1, blob=blob * 64).served()
    assert "others in between" in found(log)["reloading"].evidence


def test_only_the_servers_latest_run_counts():
    broken = Log([("Card", 8)]).load(4.6, 16, layers=(9, 33), context=131072)
    assert faults(found(broken))
    assert not found(f"{broken}{on_a_card()}")


def test_a_queue_shows_in_overlapping_and_refused_requests():
    log = on_a_card().served(20).served(39, after=20).served(58, after=20)
    assert "waited up to 38 s" in found(log)["queued"].evidence
    parallel = on_a_card(slots=4).served(20).served(39, after=20).served(58, after=20)
    assert not found(parallel)
    assert "refused" in found(on_a_card().served(1, 503))["queued"].evidence


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("OLLAMA_CTX_SIZE", "OLLAMA_CONTEXT_LENGTH"),
        ("OLLAMA_FLASH_ATTN", "OLLAMA_FLASH_ATTENTION"),
        ("OLLAMA_KEEPALIVE", "OLLAMA_KEEP_ALIVE"),
        ("OLLAMA_NUM_PARALEL", "OLLAMA_NUM_PARALLEL"),
        ("OLLAMA_NUM_THREADS", "the parameter num_thread"),
        ("OLLAMA_GPU_LAYERS", "the parameter num_gpu"),
    ],
)
def test_an_unknown_variable_gets_its_likely_name(name, meant):
    (finding,) = findings_of(Case(variables={name: "4"}))
    assert finding.evidence.endswith(f"You probably mean {meant}.")


def test_other_programs_variables_are_left_alone():
    theirs = dict.fromkeys(["OLLAMA_BASE_URL", "OLLAMA_MODEL", "OLLAMA_PORT", "OLLAMA_TOKEN"], "x")
    assert not findings_of(Case(variables=theirs, shell=theirs))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"OLLAMA_FLASH_ATTENTION": "off"}, "as on"),
        ({"OLLAMA_KV_CACHE_TYPE": "q8_0"}, "needs OLLAMA_FLASH_ATTENTION=1"),
        ({"OLLAMA_KV_CACHE_TYPE": "q8"}, "the types are"),
        ({"OLLAMA_CONTEXT_LENGTH": "32k"}, "no whole number"),
    ],
)
def test_a_setting_that_does_not_do_what_it_seems_to(variables, words):
    assert words in found(on_a_card(), variables=variables)["setting-ignored"].evidence


def test_a_variable_that_is_only_spelt_differently_is_applied():
    shell = {"OLLAMA_FLASH_ATTENTION": "true", "OLLAMA_KEEP_ALIVE": "60m"}
    server = {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KEEP_ALIVE": "1h"}
    assert not findings_of(Case(variables=server, shell=shell))


def test_a_unit_that_was_edited_after_the_start_needs_a_restart():
    unit = {"OLLAMA_NUM_PARALLEL": "4"}
    finding = found(on_a_card(), variables=unit, declared=unit)["variable-not-applied"]
    assert finding.fix.endswith("sudo systemctl restart ollama")


def test_a_card_that_the_server_does_not_find_is_unused():
    log = Log().load(4, 0.5, layers=(0, 33))
    assert "your RTX 4090" in found(log, cards=[GpuState("RTX 4090")])["gpu-unused"].evidence
    assert not found(log, cards=[], variables={"CUDA_VISIBLE_DEVICES": "-1"})
    assert "too old" in found(log.say("NVIDIA driver too old"))["gpu-unused"].evidence


def test_others_on_the_gpu_count_when_they_take_time_or_needed_memory():
    hog = GpuState("RTX 4090", 24 * GIB, others_bytes=18 * GIB)
    assert not found(on_a_card(), cards=[hog])
    assert "19.3 GB" in found(on_a_card(layers=(20, 33)), cards=[hog])["gpu-shared"].evidence
    assert (
        "60%" in found(on_a_card(), cards=[GpuState("X", others_load=0.6)])["gpu-shared"].evidence
    )
    crowded = Log([("Card", 24, 4)]).load(4.6, 0.5, layers=(20, 33))
    assert faults(found(crowded)) == ["gpu-shared", "cpu-spill"]


def test_a_hot_card_is_throttled_and_not_at_its_limit():
    seen = {"call": Call(prompt=1, answer=4), "limit": HardwareLimit(1, 3.5)}
    assert list(found(on_a_card(), **seen)) == ["at-hardware-limit"]
    assert list(found(on_a_card(), cards=[GpuState("X", throttled=["heat"])], **seen)) == [
        "throttled"
    ]
    assert not found(on_a_card(), call=Call(prompt=1, answer=9), limit=HardwareLimit(1, 3.5))


def test_a_long_answer_and_long_thinking_are_no_faults():
    long = Call(prompt=2, answer=200, answer_tokens=3000)
    assert "3000 tokens" in found(on_a_card(), call=long, own_prompt=True)["long-answer"].evidence
    thought = Call(prompt=2, answer=5, thinking=60, answer_tokens=1000, thinking_tokens=900)
    finding = found(on_a_card(), call=thought, own_prompt=True)["long-answer"]
    assert (finding.seconds, finding.fault) == (60, False)
    assert "think: false" in finding.fix


@pytest.mark.parametrize(
    ("queue", "order"), [(90, ["queued", "cpu-spill"]), (9, ["cpu-spill", "queued"])]
)
def test_findings_come_in_the_order_of_their_cost(queue, order):
    call = Call(queue=queue, prompt=10, answer=30)
    assert list(found(on_a_card(layers=(20, 33)), call=call, limit=HardwareLimit(1, 3))) == order


def test_the_api_alone_shows_a_spill_and_what_it_hides():
    case = Case(call=Call(prompt=1, answer=1), listed={"size": 10 * GIB, "size_vram": 6 * GIB})
    assert [f.evidence for f in findings_of(case)] == ["Only 60% of the model is on the GPU."]
    assert all(word in " ".join(unseen(case)) for word in ("log", "environment", "quota", "GPUs"))


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({}, 'Environment="OLLAMA_NUM_PARALLEL=1"'),
        (DOCKER, "-e OLLAMA_NUM_PARALLEL=1"),
        (MAC, "launchctl setenv OLLAMA_NUM_PARALLEL 1"),
        (MAC | {"program": BREW}, "ollama.env, add this, then run `brew services restart ollama`"),
        ({"OLLAMA_MODELS": "/var/snap/ollama/common/models"}, "edit snap.ollama.listener"),
        (WINDOWS, "SetEnvironmentVariable('OLLAMA_NUM_PARALLEL', '1', 'User')"),
    ],
)
def test_the_fix_suits_the_installation_that_a_log_shows(how, words):
    case = case_of(Log(**how).load(4, 0.5))
    assert words in set_variables(case, {"OLLAMA_NUM_PARALLEL": "1"})


def test_values_and_names_stay_text_in_a_fix(tools, tmp_path):
    value = "a b'; touch hacked; $(touch hacked) %i\""
    tools.script("ollama", 'printf %s "$OLLAMA_X" > seen')
    for fix in (
        set_option(Case(model=value), "num_ctx", 1),
        set_variables(Case(kind=Kind.SHELL), {"OLLAMA_X": value}),
    ):
        subprocess.run(["sh", "-c", fix.partition("\n")[2]], check=True)
    assert (tmp_path / "seen").read_text() == value
    assert (tmp_path / "Modelfile.fixed").read_text() == f"FROM {value}\nPARAMETER num_ctx 1\n"
    assert not (tmp_path / "hacked").exists()
    assert '%%i\\""' in set_variables(Case(kind=Kind.SYSTEMD), {"OLLAMA_X": value})


@given(st.data())
def test_a_log_that_is_cut_anywhere_can_be_read(data):
    text = str(on_a_card(layers=(20, 33)).served().load(4, 9, context=65536).served(status=503))
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    assert all(f.evidence and f.fix for f in findings_of(Case(read_history(text[start:end]))))


@pytest.mark.parametrize(
    ("prefix", "ending", "encoding"),
    [
        ("Mar 01 09:00:00 box ollama[812]: ", "\n", "utf-8"),
        ("\x1b[36mollama-1  |\x1b[0m ", "\n", "utf-8-sig"),
        ("", "\r\n", "utf-16"),
    ],
)
def test_a_saved_log_is_read_however_it_was_saved(tmp_path, prefix, ending, encoding):
    log = on_a_card(layers=(20, 33)).say("generate", 'prompt="my secret out of memory"', "DEBUG")
    path = tmp_path / "server.log"
    path.write_bytes("".join(prefix + line + ending for line in log.lines).encode(encoding))
    result = diagnose_json("--log", path)
    assert [finding["cause"] for finding in result["findings"]] == ["cpu-spill"]
    assert (result["seconds"]["load"], result["seconds"]["prompt"]) == (4.0, None)
    assert "secret" not in json.dumps(result)


def test_bad_input_names_the_fix(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    assert "journalctl" in real.cli("diagnose", "--log", "notes.txt", status=2).stderr
    assert "Check the path" in real.cli("diagnose", "--log", "none", status=2).stderr
    assert "HOST:PORT" in real.cli("diagnose", "--host", "ftp://x", status=2).stderr


def test_a_systemd_service_is_read_from_its_unit_and_journal(tools):
    variables = shlex.join(["OLLAMA_HOST=0.0.0.0:1", "OLLAMA_KV_CACHE_TYPE=q8_0"])
    unit = f"ExecStart={{ path=/bin/ollama ; }}\nEnvironment={variables}\nMainPID=4194305\n"
    tools.answer("systemctl", show=unit)
    tools.answer("journalctl", any=str(on_a_card()))
    service = running_service(1)
    assert (service.kind, service.variables["OLLAMA_KV_CACHE_TYPE"]) == (Kind.SYSTEMD, "q8_0")
    assert service.log() == str(on_a_card())
    assert running_service(2) is None


def test_a_container_is_found_by_its_published_port(tools):
    shown = {
        "Name": "/llm",
        "Path": "/bin/ollama",
        "Config": {"Image": "ollama/ollama", "Env": ["OLLAMA_NUM_PARALLEL=2"]},
        "HostConfig": {"NanoCpus": 4 * 10**9},
        "State": {"Pid": 0},
    }
    listed = "aa 0.0.0.0:81->80/tcp\nbb 127.0.0.1:1->11434/tcp\n"
    tools.answer("docker", ps=listed, inspect=json.dumps([shown]), logs="its log")
    service = running_service(1)
    assert (service.kind, service.cpu_limit, service.log()) == (Kind.DOCKER, 4, "its log")
    assert service.variables == {"OLLAMA_NUM_PARALLEL": "2"}
    assert running_service(2) is None


@pytest.mark.parametrize("name", recorded.LOGS)
def test_a_real_log_gets_its_causes(name):
    causes = {
        "vulkan": ["wrong-gpu"],  # the device is the CPU in disguise
        "vulkan-spilled": ["wrong-gpu", "cpu-spill"],
        "vulkan-spilled-experts": ["wrong-gpu", "cpu-spill"],
        "vulkan-draft": ["wrong-gpu", "cpu-spill"],
        "device-projector-left": ["cpu-spill"],  # a log doesn't show that a variable asks for it
        "two-devices-experts": ["cpu-spill"],
        "two-devices-row": ["request-failed"],
        "failed-load": ["request-failed"],
        "mlx-missing": ["request-failed"],
        "failed-memory": ["out-of-memory"],
    }
    findings = found(recorded.log(name))
    expected = causes.get(name.partition("/")[2], [])
    if "two-devices" in name and "needless-split" in findings:
        assert "OLLAMA_SCHED_SPREAD" in findings.pop("needless-split").fix
    assert faults(findings) == expected
    assert "unknown-error" not in findings
    if "spilled-experts" in name:
        assert re.match(r"The experts of 1\d layers run on the CPU", findings["cpu-spill"].evidence)


def test_a_split_is_cured_with_the_cards_selector_and_not_its_place():
    log = Log([("RTX 3090", 24), ("H200", 140)], "0.32.15").load(12, 1, devices=2)
    text = re.sub(r"id=GPU-(\d)", lambda m: f"id={m[1]} filter_id={int(m[1]) + 2}", str(log))
    assert "CUDA_VISIBLE_DEVICES=3" in found(text)["needless-split"].fix


def test_saving_the_last_prompts_cache_is_no_queue():
    call = Call(queue=3.0, prompt=1.0, answer=1.0)
    assert faults(found(on_a_card(), call=call)) == ["queued"]
    call.count_saving(2.9)
    assert (faults(found(on_a_card(), call=call)), call.total) == ([], 5.0)
