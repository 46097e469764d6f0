import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support import chats, real
from tuner.commands.steps.server_setup import private_ollama
from tuner.core.deadline import Deadline
from tuner.core.progress import Progress
from tuner.hardware import cpu
from tuner.measure.calibration import calibrate
from tuner.measure.trial_runner import TrialRunner
from tuner.workload.request import Request
from tuner.workload.workload import Workload

KNOBS = ["num_ctx", "num_batch", "num_thread", "flash_attention", "kv_cache_type"]
MODELS = {
    "cramped": "PARAMETER num_ctx 64",
    "crawling": f"PARAMETER num_batch {real.TINY_BATCH}\nPARAMETER num_ctx 64",
    "tooled": f'TEMPLATE """{chats.TEMPLATE}"""',
    "single": "PARAMETER num_thread 1",
    "slow": f"PARAMETER num_batch {real.TINY_BATCH}\n"
    'SYSTEM """You review code.\nSay "fine" or $not."""',
    "briefed": "SYSTEM You review code.\nMESSAGE user Hello\nMESSAGE assistant Show me the code.",
    "thinking": 'TEMPLATE """{{- range .Messages }}<|im_start|>{{ .Role }}\n'
    "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|im_end|>\n"
    '{{ end }}<|im_start|>assistant\n{{ if .Think }}<think>{{ end }}"""',
}
WHOLE_MODELS = {
    # Its thoughts end with their first sentence.
    "pondering": MODELS["thinking"].replace("</think>", ".") + "\nPARAMETER temperature 0",
    # Like gpt-oss, it has a control token between the prompt's end and its thoughts.
    "channelled": MODELS["thinking"].replace(
        "{{ if .Thinking }}",
        '{{ if eq .Role "assistant" }}<|im_start|>analysis\n{{ end }}{{ if .Thinking }}',
    ),
    "terse": 'TEMPLATE "{{ .Prompt }}'
    + "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello!<|im_end|>\n" * 4
    + '<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello"\nPARAMETER temperature 0',
}


@pytest.fixture(scope="package")
def models(stocked_store, tmp_path_factory):
    """The user's store: the thinned `smol:f16`, `whole:f16`, and the models made from each."""
    store = real.copy_store(stocked_store, tmp_path_factory.mktemp("models") / "store")
    with real.users_server(store, tmp_path_factory.mktemp("home")) as server:
        server.create("whole:f16", f'FROM "{real.whole_gguf()}"')
        for parent, made in {"smol:f16": MODELS, "whole:f16": WHOLE_MODELS}.items():
            for name, instructions in made.items():
                server.create(name, f"FROM {parent}\n{instructions}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OLLAMA_MODELS", str(store))
        yield store


@pytest.fixture
def trial_runner_for(models):
    @contextmanager
    def opened(model="smol:f16", version=None, prompts=(real.PROMPT,), given=(), **fields):
        requests = given or [Request({"prompt": prompt}, "test") for prompt in prompts]
        workload = Workload(requests, **{"answer_tokens": 16} | fields)
        program = real.program(version)
        with private_ollama(program, model, workload, Progress(), Deadline()) as setup:
            found = calibrate(setup.server, setup.server.own_config(KNOBS), 0, Progress())
            yield TrialRunner(setup.server, found.profile, found.baseline, [])

    return opened


@pytest.fixture
def busy_machine():
    @contextmanager
    def busy():
        spin = [sys.executable, "-c", "while True: pass"]
        spinners = [subprocess.Popen(spin) for _ in range(max(cpu.threads() // 2, 1))]
        try:
            yield
        finally:
            for spinner in spinners:
                spinner.kill()
                spinner.wait()

    return busy
