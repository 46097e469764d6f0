"""Record a real llama-server's log: python -m tests.standin.record LLAMA_SERVER MODEL.gguf

It gets the flags that Ollama 0.32 gives it. conda-forge's `llama.cpp` has one.
"""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

FOLDER = Path(__file__).with_name("recorded")
FLAGS = "--no-webui --offline -np 1 --log-verbosity 4 --no-log-prefix --no-log-timestamps"
QUANTIZED = "--cache-type-k q8_0 --cache-type-v q8_0"
RUNS = {
    "plain": ("-c 4096 --flash-attn auto -b 512 -ub 512", {}),
    "tuned": (
        f"-c 2048 --no-mmap {QUANTIZED} --flash-attn on -b 256 -ub 256 -t 1",
        {"LLAMA_ARG_SPEC_TYPE": "ngram-mod", "LLAMA_ARG_SPLIT_MODE": "row"},
    ),
    "refused": (f"-c 4096 {QUANTIZED} --flash-attn off -b 512 -ub 512", {}),
}
_METADATA = re.compile(r"llama_model_loader:|print_info:|load:")


def record(program, model, flags, variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = f"--model {model.name} --host 127.0.0.1 --port {port} {FLAGS} {flags}"
    path = FOLDER / "partial.log"
    with (
        path.open("w") as log,
        subprocess.Popen(
            [program, *arguments.split()], cwd=model.parent, env=os.environ | variables, stderr=log
        ) as server,
    ):
        while server.poll() is None:
            time.sleep(0.1)
            with suppress(httpx.HTTPError):
                httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).raise_for_status()
                server.kill()
    lines = [line for line in path.read_text().splitlines() if not _METADATA.match(line)]
    path.unlink()
    return "\n".join([f'msg="starting llama-server" cmd="llama-server {arguments}"', *lines, ""])


if __name__ == "__main__":
    for name, run in RUNS.items():
        text = record(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), *run)
        (FOLDER / f"llama-server-{name}.log").write_text(text)
