"""Sending a workload's runs: one after another, or from several clients at once."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from tuner.core.outcome import Status, Timing, TrialFailed
from tuner.core.profile import WorkloadProfile
from tuner.core.sizing import LLAMA_SERVER
from tuner.ollama.client import Client, Reply
from tuner.ollama.errors import Busy
from tuner.servers.protocol import Server
from tuner.servers.read_back import Loaded
from tuner.workload.player import Player, Step
from tuner.workload.request import Request
from tuner.workload.run import Run

MIN_UNDER_LOAD = 4


@dataclass(frozen=True)
class WeightedRun:
    """One playing of a run."""

    run: Run
    weight: float  # of each of its requests, in the sample


class Traffic:
    def __init__(self, server: Server, profile: WorkloadProfile, min_requests: int) -> None:
        self._server = server
        self._profile = profile
        under_load = max(profile.clients, MIN_UNDER_LOAD) if profile.clients > 1 else 1
        self._min_requests = max(min_requests, under_load)
        self._player = Player(server.workload)
        self._replies: list[Reply] = []  # since the warm-up
        # When a lone client's prompts were read and answered.
        self.phases: dict[str, list[tuple[float, float]]] = {"prompt": [], "answer": []}

    def plan(self, *, confirming: bool) -> list[WeightedRun]:
        """Each run at least once, the usual ones more often, and evenly spread."""
        workload = self._server.workload
        shares = workload.mix(confirming=confirming)
        counts = dict.fromkeys(shares, 1)
        for _ in range(self._min_requests - len(shares)):
            counts[max(shares, key=lambda place: shares[place] / counts[place])] += 1
        moments = [((n + 0.5) / count, p) for p, count in counts.items() for n in range(count)]
        return [WeightedRun(workload.runs[p], shares[p] / counts[p]) for _, p in sorted(moments)]

    def start_sample(self) -> None:
        self.phases = {phase: [] for phase in self.phases}

    def warm_up(self, loaded: Loaded, seconds: float) -> Timing:
        self._replies = []
        return self._player.warm_up(lambda request: self._short(loaded, request, 2, seconds).timing)

    def saving_seconds(self, loaded: Loaded, seconds: float) -> float:
        """What the first call would have waited after a whole prompt, as in production.

        llama-server copies the last prompt's cache to main memory before it starts on the next.
        The first call follows only the warm-up, so a short call after the last makes up for it.
        """
        first = self._replies[0]
        if loaded.engine != LLAMA_SERVER or first.asked_twice:
            return 0.0
        after = self._short(loaded, self._player.short_request(), 1, seconds)
        return max(after.unaccounted_seconds - first.unaccounted_seconds, 0.0)

    def call(
        self, loaded: Loaded, call: WeightedRun, max_tokens: int, seconds: float
    ) -> list[Timing]:
        """A timing for each of its requests, which may each take `seconds`."""

        def send(step: Step) -> Timing:
            length = self._profile.answer_length(step.place)
            timing = self._send(loaded, step, min(length, max_tokens), seconds)
            return replace(timing, weight=call.weight, answer_length=length)

        return self._player.play(call.run, send)

    def under_load(
        self, loaded: Loaded, calls: Sequence[WeightedRun], seconds: float
    ) -> list[Timing]:
        longest = max(map(self._profile.answer_length, self.places(calls)))

        def send(number: int) -> list[Timing]:
            return self.call(loaded, calls[number % len(calls)], longest, seconds)

        return _closed_loop(send, self._profile.clients, len(calls), self._server.client)

    def places(self, calls: Sequence[WeightedRun]) -> list[int]:
        """Where in the job each request of these calls is, in the order of their timings."""
        workload = self._server.workload
        return [workload.place(request) for call in calls for request in call.run.requests]

    def _send(self, loaded: Loaded, step: Step, tokens: int, seconds: float) -> Timing:
        body = self._server.request(loaded, step.request, num_predict=tokens, stop=[])
        if self._profile.clients > 1:
            reply = self._server.client.generate_once(body, seconds)
        else:
            started = time.monotonic()
            reply = self._server.client.generate(body, seconds)
            first_token = started + reply.timing.first_token_seconds
            self.phases["prompt"].append((started, first_token))
            self.phases["answer"].append((first_token, time.monotonic()))
        self._replies.append(reply)
        if (cached := reply.cached_tokens or 0) > step.cacheable_tokens:
            told = f"{cached} of its {reply.timing.prompt_tokens} prompt tokens came from the cache"
            raise TrialFailed(Status.CACHED, told)
        return reply.timing

    def _short(self, loaded: Loaded, request: Request, tokens: int, seconds: float) -> Reply:
        body = self._server.request(loaded, request, num_predict=tokens, stop=[])
        return self._server.client.generate(body, seconds)


def _closed_loop(
    send: Callable[[int], list[Timing]], clients: int, count: int, client: Client
) -> list[Timing]:
    """Time the calls numbered below `count`, with every client busy before and all along.

    The first calls meet an empty server and the last would meet an emptying one, which
    flatters few slots and many. So untimed ones, numbered below zero and from `count`, surround
    the timed ones.
    """
    numbers = itertools.count(-clients)
    ended = threading.Event()
    timings: dict[int, list[Timing]] = {}

    def keep_sending() -> None:
        while not ended.is_set():
            played = send(number := next(numbers))
            if 0 <= number < count:
                timings[number] = played
            if len(timings) == count:
                return

    with ThreadPoolExecutor(clients) as pool:
        loops = []
        try:
            for _ in range(clients):
                loops.append(pool.submit(keep_sending))
            for loop in wait(loops, return_when=FIRST_COMPLETED).done:
                loop.result()
        except Busy as error:
            raise Busy(f"a request of one of {clients} clients was refused: {error}") from error
        finally:
            ended.set()
            while wait(loops, timeout=0.01).not_done:
                client.hang_up()
    return [timing for number in range(count) for timing in timings[number]]
