"""The file of requests: one line of JSON for each, in order of arrival."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path
from typing import Any, NoReturn

from tuner.core.errors import BadInput
from tuner.core.progress import Progress
from tuner.core.route import Route
from tuner.system import private

_TEXT_FIELDS = "prompt", "messages", "input"  # a request with none only loads or unloads


class Recording:
    def __init__(self, path: Path, progress: Progress) -> None:
        self.path, self._progress = path, progress
        self.routes = Counter[Route]()
        self.text_models = Counter[str]()
        self.embedding_models = Counter[str]()
        self.skipped = 0  # bodies that are no JSON object
        self.lost = 0  # requests that couldn't be written
        self._file = _create(path)
        self._size = 0
        self.private = private.restrict(path)
        # One thread keeps the order, and no answer waits for the disk.
        self._writer = ThreadPoolExecutor(max_workers=1)

    def add(self, route: Route, body: bytes) -> None:
        self._writer.submit(self._keep, datetime.now(UTC), route, body)

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()
        with suppress(OSError):
            # An empty file would only stand in the way of the next attempt.
            if not self._size and not self.path.stat().st_size:
                self.path.unlink()

    def _keep(self, arrived: datetime, route: Route, body: bytes) -> None:
        text = body.decode(errors="replace")  # as Ollama reads it
        fields = _json_object(text)
        if fields is None:
            self.skipped += 1
            return
        try:
            self._append(_line(arrived, route, text))
        except OSError as error:
            self._note_loss(error)
        else:
            self._count(route, fields)

    def _append(self, line: bytes) -> None:
        """Unbuffered, so that a killed recorder loses no line that it has written."""
        written = 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError:
            # Half a line would spoil the next one too.
            self._file.seek(self._size)
            self._file.truncate()
            raise
        self._size += written

    def _note_loss(self, error: OSError) -> None:
        self.lost += 1
        if self.lost == 1:
            self._progress.warn(
                f"Can't write {self.path}: {error.strerror}. Requests still reach Ollama, "
                "and are recorded again once you make room."
            )

    def _count(self, route: Route, fields: dict[str, Any]) -> None:
        self.routes[route] += 1
        model = fields.get("model")
        named = isinstance(model, str) and model and model.isprintable()
        if named and any(map(fields.get, _TEXT_FIELDS)):
            models = self.embedding_models if route.embeds else self.text_models
            models[str(model)] += 1
        if self.routes[route] == 1:
            self._progress.note(f"Recorded the first request to {route}.")


def _create(path: Path) -> FileIO:
    try:
        return private.create(path)
    except FileExistsError:
        raise BadInput(f"{path} exists already. Move it, or choose another name with -o.") from None
    except OSError as error:
        raise BadInput(
            f"Can't create {path}: {error.strerror}. Choose another place with -o."
        ) from error


def _line(arrived: datetime, route: Route, body: str) -> bytes:
    """The body keeps its own spelling, as the order of keys can change the prompt."""
    time = arrived.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    flat = body.replace("\r", " ").replace("\n", " ")  # valid JSON has them only between values
    return f'{{"time": "{time}", "url": "{route}", "body": {flat}}}\n'.encode()


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON")
