"""The private parts of CPython and torch that the probe relies on.

CPython's frame layouts are those of cpython/frameobject.h and internal/pycore_frame.h, and are
tested on 3.8 to 3.15. A later Python gets None where it has no public way. torch's names are in one
table, which the test suite tries on 2.8.0 or on the release that TORCHLEAK_TEST_RELEASE names.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import sys
import sysconfig
from types import CellType, FrameType
from typing import Any, Callable, NamedTuple

_VERSION = sys.version_info[:2]
_WORD = ctypes.sizeof(ctypes.c_void_p)
_IS_USUAL_BUILD = _WORD == 8 and not sysconfig.get_config_var("Py_GIL_DISABLED")
# In `_PyInterpreterFrame`: the height of the stack (from 3.14, its end), and the first variable
# (from 3.14, one word later).
_STACK_TOP, _VARIABLES = 8 * _WORD, 9 * _WORD
_FRAME_DATA = object.__basicsize__ + _WORD  # from 3.11: `f_frame`, which follows `f_back`
_Objects = ctypes.POINTER(ctypes.py_object)
_TAG_BITS = _TAGGED_INTEGER = 3


class PrivateName(NamedTuple):
    """A private function or object. Calling this calls it."""

    module: str
    attribute: str
    since: str = ""
    """The first release of torch on which the probe uses it. Empty where any will do."""

    def get(self) -> Any:
        """None where it does not exist, or its module has not been imported."""
        return getattr(sys.modules.get(self.module), self.attribute, None)

    def replace(self, value: object) -> None:
        setattr(sys.modules[self.module], self.attribute, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.get()(*args, **kwargs)


_disable_torch_function = PrivateName("torch._C", "DisableTorchFunction")
when_cuda_starts = PrivateName("torch.cuda", "_lazy_call")
cuda_statistics = PrivateName("torch._C", "_cuda_memoryStats")
current_gpu = PrivateName("torch._C", "_cuda_getDevice")
set_memory_fraction = PrivateName("torch._C", "_cuda_setMemoryFraction")
reset_peak_statistics = PrivateName("torch._C", "_cuda_resetPeakMemoryStats")
reset_total_statistics = PrivateName("torch._C", "_cuda_resetAccumulatedMemoryStats")
jit_compilation_unit = PrivateName("torch.jit._state", "_python_cu")
clear_cublas_workspaces = PrivateName("torch._C", "_cuda_clearCublasWorkspaces", "1.13")
is_allocator_enabled = PrivateName("torch._C", "_cuda_cudaCachingAllocator_is_enabled", "2.16")
record_memory_history = PrivateName("torch.cuda.memory", "_record_memory_history", "1.13")
snapshot_with_history = PrivateName("torch.cuda.memory", "_snapshot", "2.1")
on_out_of_memory = PrivateName("torch._C", "_cuda_attach_out_of_memory_observer", "2.1")
current_function_mode = PrivateName("torch.overrides", "_get_current_function_mode", "2.1")
without_function_mode = PrivateName("torch.overrides", "_pop_mode_temporarily", "2.1")
next_node_number = PrivateName("torch.autograd", "_get_sequence_nr", "2.1")
loader_iterator_class = PrivateName("torch.utils.data.dataloader", "_BaseDataLoaderIter")
dispatch_mode_class = PrivateName("torch.utils._python_dispatch", "TorchDispatchMode", "2.2")
saved_tensor_class = PrivateName("torch._C._autograd", "SavedTensor", "1.10")
_process_groups = PrivateName("torch.distributed.distributed_c10d", "_world", "2.0")
# The two halves of an import, in CPython.
find_module_spec = PrivateName("_frozen_importlib", "_find_spec")
load_module = PrivateName("_frozen_importlib", "_load_unlocked")


def without_torch_overrides() -> Any:
    """A context in which a tensor subclass's `__torch_function__` is not called."""
    return (_disable_torch_function.get() or contextlib.nullcontext)()


def process_group_timeouts() -> list[float]:
    """The seconds for which another rank's collective would wait for this one."""
    found = []
    for group in list(getattr(_process_groups.get(), "pg_map", ())):
        with contextlib.suppress(Exception):  # a backend without options
            backends = map(group._get_backend, group._device_types)
            found += [backend.options._timeout.total_seconds() for backend in backends]
    return [seconds for seconds in found if seconds > 0]


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A function's variables that have a value, in a new dictionary.

    Before 3.13, `frame.f_locals` would overwrite the program's own `locals()` dictionary.
    """
    if _VERSION >= (3, 13):
        return dict(frame.f_locals)
    code, found = frame.f_code, {}
    plain, cells = code.co_varnames, (*code.co_cellvars, *code.co_freevars)
    # Each is read in one operation, since the frame may be another thread's, and move as it ends.
    slots: Any
    if _VERSION >= (3, 11):
        names = (*plain, *(name for name in cells if name not in plain))
        slots, first = _Objects.from_address(id(frame) + _FRAME_DATA), _VARIABLES // _WORD
    else:  # they end the frame object
        names = (*plain, *cells)
        slots = _Objects.from_buffer(ctypes.c_size_t(id(frame)))
        first = FrameType.__basicsize__ // _WORD - 1
    for index, name in enumerate(names, first):
        with contextlib.suppress(ValueError):  # it is unbound
            value = slots[index]
            found[name] = (
                value.cell_contents if name in cells and type(value) is CellType else value
            )
    return found


def clear_variables_holding(frame: FrameType, item: object) -> None:
    """Sets a running function's variables to None where they refer to `item`."""
    variables = frame.f_locals
    for name in [name for name, value in variables.items() if value is item]:
        variables[name] = None
        if _VERSION < (3, 13):  # where f_locals is only a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def loop_iterator(frame: FrameType) -> object:
    """Only during a line event of this frame, between two statements of a `for` loop."""
    if _VERSION < (3, 11):
        return gc.get_referents(frame)[-1]
    if not _IS_USUAL_BUILD or _VERSION > (3, 15):
        return None
    data = _word_at(id(frame) + _FRAME_DATA)
    if _VERSION >= (3, 14):
        end = _word_at(data + _STACK_TOP)
        if end - (1 if _VERSION == (3, 14) else 2) * _WORD < data + _VARIABLES + _WORD:
            return None
        if _VERSION == (3, 14):
            return _referent(_word_at(end - _WORD))
        # An index follows the iterator. Where it is a number, a sequence stands for its iterator.
        source: Any = _referent(_word_at(end - 2 * _WORD))
        index = _word_at(end - _WORD)
        if index & _TAG_BITS != _TAGGED_INTEGER:
            return source
        if not any(type(source) is kind for kind in (list, tuple, str, bytes)):
            return None
        iterator: Any = iter(source)
        iterator.__setstate__(index >> 2)
        return iterator
    height = ctypes.c_int.from_address(data + _STACK_TOP).value
    return _object_at(_word_at(data + _VARIABLES + (height - 1) * _WORD)) if height > 0 else None


class Tracer:
    """A trace function for Python 3.11 and older, installed from C.

    One that `sys.settrace` installs has each frame's variables copied out before it is called and
    back in afterwards, which can undo another thread's assignment. So the C function is
    `PyObject_RichCompareBool`: it has the right signature, and the event's number picks the
    comparison. Each returns False to go on.
    """

    def __lt__(self, frame: FrameType) -> bool:
        """The frame begins or resumes. Turn its `f_trace_opcodes` off: no comparison is left."""
        raise NotImplementedError

    def __le__(self, frame: FrameType) -> bool:
        """An exception reaches the frame."""
        return False

    def __eq__(self, frame: Any) -> bool:
        """A line begins, or the frame has jumped back."""
        raise NotImplementedError

    def __ne__(self, frame: Any) -> bool:
        """The frame returns, yields or is left by an exception."""
        raise NotImplementedError

    def installer(self) -> Callable[[], None]:
        """Calling it traces the calling thread. `sys.settrace(None)` ends that."""
        kind = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.py_object)
        set_trace = kind(("PyEval_SetTrace", ctypes.pythonapi))
        compare = ctypes.cast(ctypes.pythonapi["PyObject_RichCompareBool"], ctypes.c_void_p)
        return functools.partial(set_trace, compare, ctypes.py_object(self))


def graph_age(tensor: Any) -> int:
    """Lower for a tensor that an earlier operation made. 0 on a release that does not tell."""
    try:
        return int(object.__getattribute__(tensor, "grad_fn")._sequence_nr())
    except Exception:
        return 0


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _referent(reference: int) -> object:
    """From 3.14 the stack holds tagged references: `_PyStackRef`."""
    return None if reference & _TAG_BITS == _TAGGED_INTEGER else _object_at(reference & ~_TAG_BITS)


def _object_at(address: int) -> object:
    slot = ctypes.c_size_t(address)  # `ctypes.cast` would leave a reference cycle
    return ctypes.py_object.from_address(ctypes.addressof(slot)).value if address else None
