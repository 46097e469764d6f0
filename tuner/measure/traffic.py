"""Sending a workload's requests: one after another, or from several clients at once."""

import itertools
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace

from tuner.core.job import Job
from tuner.core.outcome import Status, Timing, TrialFailed
from tuner.core.sizing import LLAMA_SERVER
from tuner.measure.loaded import Loaded
from tuner.measure.rig import Rig
from tuner.ollama.client import Client, Reply

FEWEST_UNDER_LOAD = 4

Call = tuple[int, float]  # a request's place in the workload, and this call's weight


class Traffic:
    def __init__(self, rig: Rig, job: Job, fewest_requests: int) -> None:
        self._rig, self._job = rig, job
        under_load = max(job.clients, FEWEST_UNDER_LOAD) if job.clients > 1 else 1
        self._fewest = max(fewest_requests, under_load)
        self._numbers = itertools.count(random.randrange(10**5))
        self._cacheable = 0  # the warm-up's tokens: no timed call may get more from the cache
        self._replies: list[Reply] = []  # since the warm-up

    def nonce(self) -> str:
        """Lone digits take the same tokens whatever they are; the first is never the last one's."""
        return " ".join(reversed(f"{next(self._numbers) % 10**5:05d}")) + "\n"

    def plan(self, *, confirming: bool) -> list[Call]:
        """Each request at least once, the usual ones more often, and evenly spread."""
        shares = self._rig.workload.mix(confirming=confirming)
        counts = dict.fromkeys(shares, 1)
        for _ in range(self._fewest - len(shares)):
            counts[max(shares, key=lambda place: shares[place] / counts[place])] += 1
        moments = [((n + 0.5) / count, p) for p, count in counts.items() for n in range(count)]
        return [(place, shares[place] / counts[place]) for _, place in sorted(moments)]

    def warm_up(self, loaded: Loaded, seconds: float) -> Timing:
        """After this the cache holds what all requests begin with, as it does in production."""
        timing = self._short_call(loaded, 2, seconds).timing
        self._cacheable, self._replies = timing.prompt_tokens, []
        return timing

    def saving_seconds(self, loaded: Loaded, seconds: float) -> float:
        """What the first call would have waited after a whole prompt, as in production.

        llama-server copies the last prompt's cache to main memory before it starts on the next.
        The first call follows only the warm-up, so a short call after the last makes up for it.
        """
        first = self._replies[0]
        if loaded.engine != LLAMA_SERVER or first.asked_twice:
            return 0.0
        after = self._short_call(loaded, 1, seconds)
        return max(after.unaccounted_seconds - first.unaccounted_seconds, 0.0)

    def call(self, loaded: Loaded, call: Call, most_tokens: int, seconds: float) -> Timing:
        (place, weight), workload, client = call, self._rig.workload, self._rig.server.client
        length = self._job.answer_length(place)
        request = workload.requests[place].marked(workload.shared_until, self.nonce())
        body = self._rig.request(loaded, request, num_predict=min(length, most_tokens), stop=[])
        send = client.generate if self._job.clients == 1 else client.generate_once
        self._replies.append(reply := send(body, seconds))
        if (cached := reply.cached_tokens or 0) > self._cacheable:
            told = f"{cached} of its {reply.timing.prompt_tokens} prompt tokens came from the cache"
            raise TrialFailed(Status.CACHED, told)
        return replace(reply.timing, weight=weight, answer_length=length)

    def under_load(self, loaded: Loaded, calls: Sequence[Call], seconds: float) -> list[Timing]:
        longest = max(self._job.answer_length(place) for place, _ in calls)

        def send(number: int) -> Timing:
            return self.call(loaded, calls[number % len(calls)], longest, seconds)

        return _closed_loop(send, self._job.clients, len(calls), self._rig.server.client)

    def _short_call(self, loaded: Loaded, tokens: int, seconds: float) -> Reply:
        workload = self._rig.workload
        request = workload.longest.opening(workload.shared_until, self.nonce() + "Hello")
        body = self._rig.request(loaded, request, num_predict=tokens, stop=[])
        return self._rig.server.client.generate(body, seconds)


def _closed_loop(
    send: Callable[[int], Timing], clients: int, count: int, client: Client
) -> list[Timing]:
    """Time the requests numbered below `count`, with every client busy before and all along.

    The first requests meet an empty server and the last would meet an emptying one, which
    flatters few slots and many. So untimed ones, numbered below zero and from `count`, surround
    the timed ones.
    """
    numbers, ended = itertools.count(-clients), threading.Event()
    timings: dict[int, Timing] = {}

    def keep_sending() -> None:
        while not ended.is_set():
            timing = send(number := next(numbers))
            if 0 <= number < count:
                timings[number] = timing
            if len(timings) == count:
                return

    with ThreadPoolExecutor(clients) as pool:
        loops = []
        try:
            for _ in range(clients):
                loops.append(pool.submit(keep_sending))
            for loop in wait(loops, return_when=FIRST_COMPLETED).done:
                loop.result()
        except TrialFailed as failure:
            if failure.status is not Status.REFUSED:
                raise
            told = f"a request of one of {clients} clients was refused: {failure}"
            raise TrialFailed(failure.status, told) from failure
        finally:
            ended.set()
            while wait(loops, timeout=0.01).not_done:
                client.hang_up()
    return [timings[number] for number in range(count)]
