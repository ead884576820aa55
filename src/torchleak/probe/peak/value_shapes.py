"""On nullcuda, gives each result whose shape depends on values its largest size.

The operators are replaced in torch's dispatcher, so a boolean index, `masked_select` and their
backward passes are covered too: all of them call `nonzero`.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import math
import warnings
from typing import Any, Callable

import torch

from torchleak.probe.nullcuda.runtime import Pretence, runtime
from torchleak.probe.program import compiler
from torchleak.protocol.peak import GuessKind

# From nullcuda.h: `enum knowledge` and LARGEST_VALUE.
_DOUBTFUL, _EXACT, _LARGEST_VALUE = 1, 2, 32 << 10
_libraries: list[Any] = []  # a library that is freed takes its operators away


def take_largest_sizes(note: Callable[[GuessKind], None]) -> None:
    """`note` is called whenever a size had to be made up."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    asks = "allow_override" in inspect.signature(library.impl).parameters
    options = {"allow_override": True} if asks else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being replaced
        for name, make_up in _OPERATORS.items():
            kernel = functools.partial(_run, name, make_up, note)
            library.impl(name, kernel, "CUDA", **options)
        library.impl("isfinite", _isfinite, "CUDA", **options)
    compiler.hide(_isfinite, _run, _known_values, _indices, *_OPERATORS.values())


def _run(
    name: str,
    make_up: Callable[..., Any],
    note: Callable[[GuessKind], None],
    tensor: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if kwargs.get("output_size") is not None:
        return make_up(tensor, *args, **kwargs)
    if make_up is _bincount and len(args) > 1 and args[1]:  # `minlength` is the number of classes
        return make_up(tensor, *args, **kwargs)
    has_weights = any(isinstance(each, torch.Tensor) for each in args)
    if not has_weights and (known := _known_values(tensor)) is not None:
        found = getattr(torch.ops.aten, name.partition(".")[0])(known, *args, **kwargs)
        is_one = isinstance(found, torch.Tensor)
        return found.to(tensor.device) if is_one else tuple(t.to(tensor.device) for t in found)
    runtime().nullcuda_pretend(Pretence.READ_BACK)  # from now on, nothing may leave the machine
    note("unbounded" if make_up in (_repeat_interleave, _bincount) else "largest")
    return make_up(tensor, *args, **kwargs)


def _known_values(tensor: Any) -> Any:
    """A copy on the host, if the program put these values there and has not changed them."""
    size = tensor.numel() * tensor.element_size()
    if size > _LARGEST_VALUE or not tensor.is_contiguous():
        return None
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    addresses = map(ctypes.c_void_p, (copy.data_ptr(), tensor.data_ptr()))
    known = runtime().nullcuda_recall(*addresses, ctypes.c_size_t(size)) if size else _EXACT
    is_unchanged = known == _DOUBTFUL and not tensor.is_inference() and not tensor._version
    return copy if known == _EXACT or is_unchanged else None


def _isfinite(tensor: Any) -> Any:
    """A loss reads back as 0, which is finite. A made-up False would skip the backward pass."""
    if tensor.numel() == 1:
        return torch.ones(tensor.shape, dtype=torch.bool, device="cpu").to(tensor.device)
    return (tensor == tensor) * (tensor.abs() != math.inf)


def _indices(like: Any, shape: Any, is_wanted: bool = True) -> Any:
    return like.new_empty(shape if is_wanted else 0, dtype=torch.int64)


def _nonzero(tensor: Any) -> Any:
    return _indices(tensor, (tensor.dim(), tensor.numel())).t()


def _unique(tensor: Any, sorted: bool = True, return_inverse: bool = False) -> Any:
    return _unique_consecutive(tensor, return_inverse)[:2]


def _unique_with_counts(tensor: Any, sorted: bool = True, *wanted: bool) -> Any:
    return _unique_consecutive(tensor, *wanted)


def _unique_along(tensor: Any, dim: int, sorted: bool = True, *wanted: bool) -> Any:
    return _unique_consecutive_along(tensor, dim, *wanted)


def _unique_consecutive(
    tensor: Any, inverse: bool = False, counts: bool = False, dim: Any = None
) -> Any:
    if dim is not None:
        return _unique_consecutive_along(tensor, dim, inverse, counts)
    values = tensor.new_empty(tensor.numel())
    return values, _indices(tensor, tensor.shape, inverse), _indices(tensor, len(values), counts)


def _unique_consecutive_along(
    tensor: Any, dim: int, inverse: bool = False, counts: bool = False
) -> Any:
    values, length = tensor.new_empty(tensor.shape), tensor.shape[dim]
    return values, _indices(tensor, length, inverse), _indices(tensor, length, counts)


def _repeat_interleave(repeats: Any, output_size: Any = None) -> Any:
    """Nothing bounds the counts, so each is taken as 1."""
    return repeats.new_empty(repeats.numel() if output_size is None else output_size)


def _bincount(tensor: Any, weights: Any = None, minlength: int = 0) -> Any:
    length = max(minlength, min(1, tensor.numel()))
    if weights is None:
        return _indices(tensor, length)
    return weights.new_empty(length, dtype=None if weights.dtype == torch.float32 else torch.double)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "nonzero": _nonzero,
    "_unique": _unique,
    "_unique2": _unique_with_counts,
    "unique_dim": _unique_along,
    "unique_consecutive": _unique_consecutive,
    "unique_dim_consecutive": _unique_consecutive_along,
    "bincount": _bincount,
    "repeat_interleave.Tensor": _repeat_interleave,
}
