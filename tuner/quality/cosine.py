"""How far a configuration's embeddings are from a reference's: one less their cosine."""

import math

import numpy as np
from numpy.typing import NDArray

from tuner.core.outcome import Drift, Status, TrialFailed
from tuner.core.profile import WorkloadProfile
from tuner.core.values import Config
from tuner.quality.drift import MAX_POSITIONS
from tuner.servers.protocol import Server
from tuner.workload.request import Request


class CosineMeter:
    """A `Meter` that always takes the same inputs, spread over the workload."""

    def __init__(self, server: Server, reference: Config, profile: WorkloadProfile) -> None:
        self._server = server
        self._reference = reference
        self._seconds = max(300 * profile.call_seconds, 600)
        self._requests = _spread(server.workload.given)
        self._expected: NDArray[np.float64] | None = None

    def prepare(self, positions: int) -> None:
        if self._expected is None:
            self._expected = self._unit_vectors(self._reference)

    def measure(self, config: Config, positions: int) -> Drift:
        self.prepare(positions)
        assert self._expected is not None
        found = self._unit_vectors(config)
        if found.shape != self._expected.shape:
            raise TrialFailed(Status.DRIFTED, "its vectors have another size")
        cosines = (found * self._expected).sum(axis=1)
        distances = [round(max(1 - float(cosine), 0), 6) for cosine in cosines]
        return Drift(distances, same_top_token=0, exhausted=True)

    def _unit_vectors(self, config: Config) -> NDArray[np.float64]:
        rows = []
        with self._server.load(config, fresh=False) as loaded:
            for request in self._requests:
                body = self._server.request(loaded, request)
                rows += self._server.client.generate(body, self._seconds).last["embeddings"]
        vectors = np.array(rows, dtype=np.float64)
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        vectors /= np.maximum(lengths, 1e-12)
        return vectors


def _spread(requests: list[Request]) -> list[Request]:
    inputs = sum(len(request.turns) for request in requests)
    return requests[:: math.ceil(inputs / MAX_POSITIONS)]
