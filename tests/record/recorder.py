"""`tune record` in a process of its own."""

import json
import re
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.forked import Run


class Recorder(Run):
    def __init__(self, *arguments, file="calls.jsonl", **options):
        super().__init__("record", "-o", file, "--port", 0, *arguments, **options)
        self.file = Path(file)
        self.until(lambda: "Ctrl-C" in self.said)
        self.url = re.search(r"Recording on (\S+),", self.said)[1]
        self.port = httpx.URL(self.url).port
        self.http = httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=20)

    def lines(self):
        return [json.loads(line) for line in self.file.read_bytes().splitlines()]

    def stop(self, number=signal.SIGINT, status=0):
        self.send(number)
        return self.ended(status)


@contextmanager
def recording(*arguments, **options):
    recorder = Recorder(*arguments, **options)
    with recorder.http:
        yield recorder
    if recorder.process.is_alive():
        recorder.stop()


def soon(condition):
    patience = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < patience
        time.sleep(0.005)
