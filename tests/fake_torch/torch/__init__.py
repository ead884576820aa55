import contextlib
import types

from . import autograd, nn, optim, utils

__all__ = ["Tensor", "autograd", "empty", "nn", "optim", "uint8", "utils"]

uint8 = None
_C = types.SimpleNamespace(DisableTorchFunction=contextlib.nullcontext)


class Tensor(bytearray):
    def numel(self):
        return len(self)


def empty(size, dtype=None):
    return Tensor(size)
