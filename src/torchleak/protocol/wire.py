"""Messages as bytes: a length, then a pickle of the protocol's own classes."""

from __future__ import annotations

import io
import pickle
import struct
from typing import Any

_LENGTH = struct.Struct("!I")
_PACKAGES = ("torchleak.protocol.", "torchleak.trace.")


def encode(message: object) -> bytes:
    body = pickle.dumps(message, protocol=4)  # the newest that Python 3.8 and later all write alike
    return _LENGTH.pack(len(body)) + body


class Decoder:
    """Takes bytes as they come. What a killed process left half sent is never complete."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        self._pending += data
        messages = []
        while len(self._pending) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._pending)[0]
            if len(self._pending) < end:
                break
            messages.append(_Unpickler(io.BytesIO(self._pending[_LENGTH.size : end])).load())
            del self._pending[:end]
        return messages


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A stray torch.Size in a message would otherwise import torch into the controller.
        if not module.startswith(_PACKAGES) or "." in name:
            raise pickle.UnpicklingError(f"{module}.{name} is not part of the protocol")
        return super().find_class(module, name)
