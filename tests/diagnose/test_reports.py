"""Users' reports, each rebuilt from its facts. A test's name has the thread's number."""

import pytest

from tests.diagnose.logs import DOCKER, MAC, WINDOWS, Log
from tuner.diagnose.case import Case, GpuState
from tuner.diagnose.diagnosis import Diagnosis, findings_of
from tuner.ollama.log.history import read_history

BREW = "/opt/homebrew/Cellar/ollama/0.24.0/bin/ollama"


def case_of(log, **seen):
    history = read_history(str(log))
    return Case(history, **{"kind": history.kind} | seen)


def found(log, **seen):
    return {finding.cause: finding for finding in findings_of(case_of(log, **seen))}


def faults(findings):
    return [cause for cause, finding in findings.items() if finding.fault]


def test_9181_a_context_of_64000_pushes_layers_off_four_cards():
    log = Log([("Card", 22)] * 4, "0.5.12").load(
        69.8, 19.5, layers=(44, 81), devices=4, context=64000
    )
    findings = found(log)
    assert faults(findings) == ["context-oversized", "cpu-spill"]
    assert "44 of 81 layers" in findings["cpu-spill"].evidence
    assert "64000 tokens takes 20.9 GB" in findings["context-oversized"].evidence


def test_14082_an_upgrade_raises_the_default_context():
    log = Log([("Radeon", 32)], library="ROCm").load(18.5, 32, layers=(39, 65), context=131072)
    findings = found(log)
    assert faults(findings) == ["context-oversized", "cpu-spill"]
    size = int(findings["context-oversized"].fix.partition("num_ctx ")[2].partition(",")[0])
    assert size >= 8192
    assert 18.5 + 32 * size / 131072 < 30


def test_14130_a_misnamed_variable_leaves_a_context_that_gets_the_server_killed():
    log = Log([("Radeon 890M", 48)], library="Vulkan").load(17, 24, context=262144, seconds=None)
    log.raw("systemd[1]: ollama.service: A process of this unit has been killed by the OOM killer.")
    findings = found(log, variables={"OLLAMA_NUM_CTX": "8192"})
    assert faults(findings) == ["out-of-memory", "context-oversized", "unknown-variable"]
    assert 'Environment="OLLAMA_CONTEXT_LENGTH=8192"' in findings["unknown-variable"].fix
    assert "sudo systemctl edit ollama" in findings["unknown-variable"].fix


def test_10874_on_a_mac_the_context_keeps_the_whole_model_off_the_gpu():
    log = Log([("Apple M1", 5.3)], library="Metal", program=BREW, **MAC)
    findings = found(log.load(3.6, 2, layers=(0, 33)))
    assert faults(findings) == ["context-oversized", "cpu-spill"]
    assert "num_ctx 2048" in findings["context-oversized"].fix


def test_5756_parallel_slots_multiply_the_cache():
    log = Log([("A100 MIG 3g.20gb", 20)], "0.5.12", OLLAMA_NUM_PARALLEL="64")
    findings = found(log.load(4.3, 16, layers=(15, 33), context=2048, slots=64))
    assert faults(findings) == ["context-oversized", "cpu-spill"]
    assert "OLLAMA_NUM_PARALLEL=1" in findings["context-oversized"].fix


def test_13165_a_poor_split_leaves_room_unused():
    log = Log([("Card", 22)] * 4).load(39.6, 40, layers=(19, 81), devices=4, context=131072)
    findings = found(log)
    assert "19 of 81 layers" in findings["cpu-spill"].evidence
    assert "num_gpu 81" in findings["cpu-spill"].fix


def test_11986_a_model_that_fits_the_largest_card_is_split():
    log = Log([("RTX 3090", 24), ("H200", 140), ("RTX 3090", 24)]).load(12, 1, devices=3)
    findings = found(log)
    assert list(findings) == ["needless-split"]
    assert "CUDA_VISIBLE_DEVICES=GPU-1" in findings["needless-split"].fix


def test_7253_spreading_is_named_as_the_cause_of_a_split():
    log = Log([("RTX 4090", 24)] * 2, OLLAMA_SCHED_SPREAD="true").load(4.3, 0.5, devices=2)
    assert "UnsetEnvironment=OLLAMA_SCHED_SPREAD" in found(log)["needless-split"].fix


@pytest.mark.parametrize(("count", "size", "weights"), [(2, 24, 39.6), (4, 80, 213)])
def test_11917_and_302_low_utilisation_on_several_cards_is_no_fault(count, size, weights):
    log = Log([("Card", size)] * count, **DOCKER).load(weights, 1.3, devices=count)
    findings = found(log, cards=[GpuState("Card", size * 2**30, 1 / count)] * count)
    assert list(findings) == ["gpus-take-turns"]
    assert not faults(findings)
    assert f"about {100 // count}%" in findings["gpus-take-turns"].evidence


@pytest.mark.parametrize(
    ("settings", "hint"),
    [({"cache_type": "q8_0"}, "an f16 cache"), ({"flash": False}, "flash attention")],
)
def test_11949_and_8335_settings_that_may_be_slow_are_left_to_a_study(settings, hint):
    case = case_of(Log([("Card", 12)]).load(7.6, 1, **settings).served())
    diagnosis = Diagnosis("", case, findings_of(case), [], "tune")
    assert diagnosis.healthy
    assert [text[: len(hint)] for text in diagnosis.worth_trying] == [hint]


def test_17916_threads_exceed_a_containers_quota():
    log = Log(version="0.32.15", **DOCKER).load(1.9, 0.4, layers=(0, 29), threads=8)
    findings = found(log, quota=4.0, affinity=8)
    assert list(findings) == ["too-many-threads"]
    assert "num_thread 4" in findings["too-many-threads"].fix


def test_10814_threads_exceed_slurms_allocation():
    findings = found(Log().load(4, 0.5, layers=(0, 33), threads=64), affinity=24, cores=64)
    assert "num_thread 24" in findings["too-many-threads"].fix


def test_11220_slurms_rocr_variable_hides_nvidia_cards():
    log = Log(CUDA_VISIBLE_DEVICES="0", ROCR_VISIBLE_DEVICES="0", OLLAMA_MODELS="/scratch/models")
    findings = found(log.load(4, 0.5, layers=(0, 33)))
    assert list(findings) == ["gpu-unused"]
    assert "without ROCR_VISIBLE_DEVICES" in findings["gpu-unused"].fix


def test_polis_2260_a_container_on_a_mac_has_no_gpu():
    findings = found(Log(**DOCKER).load(4.6, 0.5, layers=(0, 33)), system="darwin", cards=[])
    assert findings["gpu-unused"].fix == "Run Ollama outside Docker."


def test_12323_a_container_loses_its_gpu_while_ps_still_shows_it():
    log = Log([("RTX 3060", 12)], **DOCKER).load(4.6, 0.5, lost=True)
    findings = found(log, listed={"size": 5 * 2**30, "size_vram": 5 * 2**30})
    assert list(findings) == ["gpu-unused"]
    assert "cgroupfs" in findings["gpu-unused"].fix


def test_16873_and_10155_windows_lends_main_memory_instead_of_failing():
    findings = found(Log([("RTX 4090", 24)], **WINDOWS).load(35.5, 1))
    assert "13.4 GB more is placed on the GPU" in findings["cpu-spill"].evidence


def test_1800_a_long_prompts_batch_runs_out_of_memory():
    log = Log([("RTX 4090", 24)]).load(17.5, 3, layers=(63, 63), context=12288).served()
    log.raw("CUDA error: out of memory").served(status=500)
    assert "num_batch 256" in found(log)["out-of-memory"].fix
    assert faults(found(log.served())) == ["out-of-memory"]  # the next long prompt will fail too


def test_5136_too_low_an_estimate_puts_too_many_layers_on_the_card():
    log = Log([("Radeon", 16)], library="ROCm").load(15.6, 1, layers=(23, 28))
    assert "num_gpu 20" in found(log.raw("ROCm error: out of memory"))["out-of-memory"].fix


def test_8099_the_default_context_cuts_a_prompt():
    log = Log(version="0.5.12").load(1.9, 0.9, layers=(0, 29), context=2048, slots=4)
    log.say("truncating input prompt", "limit=2048 prompt=3858 keep=5 new=2048", "WARN").served()
    finding = found(log)["prompt-truncated"]
    assert "3858 tokens was cut to 2048" in finding.evidence
    assert "num_ctx 6144" in finding.fix
    assert not found(log.load(1.9, 0.7, layers=(0, 29), context=6144).served())


def test_17427_a_prompt_is_cut_to_half_of_the_context():
    log = Log(version="0.32.15").load(1.9, 0.9, layers=(0, 29), context=8192)
    log.say("truncating input prompt", "limit=4098 prompt=9000 keep=4 new=4098", "WARN")
    assert "9000 tokens was cut to 4098" in found(log)["prompt-truncated"].evidence


def test_aider_3594_a_client_that_varies_the_context_reloads_every_time():
    log = Log([("Card", 24)] * 2)
    for context in (9216, 10240, 11264):
        log.load(39.6, 3, devices=2, context=context, seconds=68).served(90)
    finding = found(log)["reloading"]
    assert "68 s each, with num_ctx 9216 or 10240 or 11264" in finding.evidence


def test_8437_a_slow_load_times_out():
    log = Log([("Card", 12)], **DOCKER).load(8.4, 0.8, seconds=None)
    log.say("error loading", 'error="timed out waiting for llama runner to start"', "ERROR")
    assert "-e OLLAMA_LOAD_TIMEOUT=30m" in found(log)["slow-load"].fix


def test_2940_an_export_in_the_shell_never_reaches_the_service():
    log = Log([("Card", 24)]).load(4, 0.5)
    findings = found(log, variables={}, shell={"OLLAMA_NUM_PARALLEL": "4"})
    assert 'Environment="OLLAMA_NUM_PARALLEL=4"' in findings["variable-not-applied"].fix


def test_16896_the_apps_context_setting_is_ignored():
    log = Log([("Apple M3", 48)], library="Metal", OLLAMA_CONTEXT_LENGTH="65536", **MAC)
    findings = found(log.load(4, 0.5, context=4096), trained_context=131072)
    assert "is 65536, but the model runs with 4096" in findings["setting-ignored"].evidence


def test_6160_a_spill_that_would_fit_is_told_so():
    findings = found(Log([("Card", 24)]).load(18.5, 2, layers=(60, 65)))
    assert "num_gpu 65" in findings["cpu-spill"].fix
