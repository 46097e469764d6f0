"""The text of a prompt file. Requests may be too many to hold as one text."""

import codecs
import io
import json
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from tuner.core.errors import BadInput
from tuner.core.units import show_bytes
from tuner.system.files import MAX_TEXT_BYTES, NotText, decode

MAX_BYTES = 500_000_000
_PIECE_BYTES = 1_000_000
_RECORDING = b'{"time"'
_BEYOND_ASCII = bytes(range(128, 256))


class PromptFile:
    def __init__(self, stream: BinaryIO, subject: str) -> None:
        self._stream = stream
        self._subject = subject
        self._head = stream.read(MAX_TEXT_BYTES + 1)
        self._is_long = len(self._head) > MAX_TEXT_BYTES
        if not self._is_long and self._head.startswith(_RECORDING):
            # A recorder that is killed can leave half of a character.
            self._head = self._head.rstrip(_BEYOND_ASCII)
        self.bytes_read = len(self._head)
        self.start = next(self._in_pieces()) if self._is_long else self._decoded()

    def whole(self) -> str:
        return self._decoded() if self._is_long else self.start

    def pieces(self) -> Iterator[str]:
        return self._in_pieces() if self._is_long else iter([self.start])

    def _decoded(self) -> str:
        return decode(self._head, self._subject).replace("\r\n", "\n").replace("\r", "\n")

    def _in_pieces(self) -> Iterator[str]:
        unicode = codecs.getincrementaldecoder(json.detect_encoding(self._head))()
        decoder = io.IncrementalNewlineDecoder(unicode, translate=True)
        try:
            for stream in (io.BytesIO(self._head), self._stream):
                for data in iter(partial(stream.read, _PIECE_BYTES), b""):
                    self.bytes_read += len(data) if stream is self._stream else 0
                    if self.bytes_read > MAX_BYTES:
                        raise BadInput(
                            f"{self._subject} is over {show_bytes(MAX_BYTES)}. Give a part of it."
                        )
                    yield decoder.decode(data)
        except UnicodeDecodeError:
            raise NotText(
                f"{self._subject} is over {show_bytes(MAX_TEXT_BYTES)}, and is not text in UTF-8. "
                "Save it as that, or give a smaller one."
            ) from None
