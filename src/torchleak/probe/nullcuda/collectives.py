"""Collectives that carry objects or steer the program, among ranks of which few are running.

What one rank sends is the real thing. What all ranks send is taken to be like this one's.
"""

from __future__ import annotations

import ctypes
import pickle
import zlib
from typing import Any, Callable, Dict

from torchleak.probe.nullcuda.limits import LIMIT
from torchleak.probe.nullcuda.ranks import Ranks
from torchleak.probe.nullcuda.runtime import runtime

Given = Dict[str, Any]
_LARGEST_VALUE, _EXACT = 32 << 10, 2  # as in nullcuda.h


class HostCollectives:
    def __init__(
        self, torch: Any, ranks: Callable[[], Ranks | None], wake: Callable[[int], None]
    ) -> None:
        self._torch, self._dist = torch, torch.distributed
        self._find_ranks, self._wake = ranks, wake

    def stand_ins(self) -> dict[str, Callable[[Any, Given], Any]]:
        methods = {
            "barrier": self._barrier,
            "monitored_barrier": self._barrier,
            "all_gather": self._all_gather,
            "broadcast": self._broadcast,
            "broadcast_object_list": self._broadcast_objects,
            "scatter_object_list": self._scatter_objects,
            "all_gather_object": self._all_gather_object,
            "gather_object": self._gather_object,
            "send_object_list": self._send_objects,
            "recv_object_list": self._receive_objects,
            **dict.fromkeys(("send", "isend", "recv", "irecv"), self._point_to_point),
        }
        return {name: self._in_members(method) for name, method in methods.items()}

    @property
    def _ranks(self) -> Ranks:
        ranks = self._find_ranks()
        assert ranks is not None
        return ranks

    def _in_members(self, method: Callable[[Any, Given, list[int]], Any]) -> Any:
        def stand_in(original: Any, given: Given) -> Any:
            group = given["group"] or self._dist.group.WORLD
            if not isinstance(group, self._dist.ProcessGroup):  # this rank is not in it
                return original()
            return method(original, given, self._dist.get_process_group_ranks(group))

        return stand_in

    def _barrier(self, original: Any, given: Given, members: list[int]) -> Any:
        """Rank 0 often prepares files that the others wait for."""
        if self._ranks.rank == 0:
            self._ranks.send(_topic("barrier", members), b"")
        elif 0 in members:
            self._ranks.receive(0, _topic("barrier", members))
        return original() if given.get("async_op") else None

    def _all_gather(self, original: Any, given: Given, members: list[int]) -> Any:
        """Some releases fill the list in a kernel, which would lose the values."""
        content = _read(given["tensor"]) if self._is_small(given["tensor"]) else b""
        work = original()
        for each in given["tensor_list"]:
            if self._is_small(each) and len(content) == _size(each) + 1:
                _write(each, content)
        return work

    def _broadcast(self, original: Any, given: Given, members: list[int]) -> Any:
        """Whole numbers may be sizes or flags. Weights are not worth waking a rank for."""
        work, tensor, sender = original(), given["tensor"], _named(given, "src", members)
        if not self._is_small(tensor) or (sender and tensor.is_floating_point()):
            return work
        topic = _topic("values", members)
        if sender == self._ranks.rank:
            self._ranks.send(topic, _read(tensor))
        elif (content := self._ranks.receive(sender, topic)) and len(content) == _size(tensor) + 1:
            _write(tensor, content)
        return work

    def _point_to_point(self, original: Any, given: Given, members: list[int]) -> Any:
        """The peer may be a stage of a pipeline, with layers of its own."""
        self._wake(_named(given, "dst" if "dst" in given else "src", members))
        return original()

    def _is_small(self, tensor: Any) -> bool:
        is_plain = type(tensor) is self._torch.Tensor and tensor.layout == self._torch.strided
        has_bytes = is_plain and not tensor.is_meta and tensor.is_contiguous()
        return bool(has_bytes and 0 < _size(tensor) <= _LARGEST_VALUE)

    def _broadcast_objects(self, original: Any, given: Given, members: list[int]) -> None:
        objects = given["object_list"]
        objects[:] = self._shared(objects, _named(given, "src", members), members)

    def _scatter_objects(self, original: Any, given: Given, members: list[int]) -> None:
        sender = _named(given, "src", members)
        objects = self._shared(given["scatter_object_input_list"], sender, members)
        given["scatter_object_output_list"][0] = objects[members.index(self._ranks.rank)]

    def _all_gather_object(self, original: Any, given: Given, members: list[int]) -> None:
        self._barrier(original, given, members)
        given["object_list"][: len(members)] = _copies(given["obj"], len(members))

    def _gather_object(self, original: Any, given: Given, members: list[int]) -> None:
        if _named(given, "dst", members) == self._ranks.rank:
            given["object_gather_list"][: len(members)] = _copies(given["obj"], len(members))

    def _send_objects(self, original: Any, given: Given, members: list[int]) -> None:
        receiver = _named(given, "dst", members)
        self._ranks.send(f"to-{receiver}", pickle.dumps(list(given["object_list"])))

    def _receive_objects(self, original: Any, given: Given, members: list[int]) -> int:
        if given["src"] is None and given.get("group_src") is None:
            raise RuntimeError(f"{LIMIT} receive objects from any rank at all; name one with src=")
        sender = _named(given, "src", members)
        given["object_list"][:] = self._received(sender, f"to-{self._ranks.rank}")
        return sender

    def _shared(self, objects: Any, sender: int, members: list[int]) -> Any:
        if sender != self._ranks.rank:
            return self._received(sender, _topic("objects", members))
        self._ranks.send(_topic("objects", members), pickle.dumps(list(objects)))
        return list(objects)

    def _received(self, sender: int, topic: str) -> Any:
        if (content := self._ranks.receive(sender, topic)) is None:
            raise RuntimeError(
                f"{LIMIT} get the objects of rank {sender}, which has ended or has no process on "
                "this machine; start the job with torchrun, or use --device cuda"
            )
        return pickle.loads(content)


def _topic(kind: str, members: list[int]) -> str:
    return f"{kind}-{zlib.crc32(repr(members).encode())}"


def _named(given: Given, role: str, members: list[int]) -> int:
    """The global rank, which may be given by its place in the group."""
    place = given.get(f"group_{role}")
    return int(given[role] or 0) if place is None else members[int(place)]


def _copies(item: object, count: int) -> list[Any]:
    content = pickle.dumps(item)
    return [pickle.loads(content) for _ in range(count)]


def _size(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _read(tensor: Any) -> bytes:
    """A byte for how well the value is known, and then the value."""
    size = _size(tensor)
    if not tensor.is_cuda:
        return bytes([_EXACT]) + ctypes.string_at(tensor.data_ptr(), size)
    value, address = ctypes.create_string_buffer(size), ctypes.c_void_p(tensor.data_ptr())
    return bytes([runtime().nullcuda_recall(value, address, ctypes.c_size_t(size))]) + value.raw


def _write(tensor: Any, content: bytes) -> None:
    known, value, address = content[0], content[1:], ctypes.c_void_p(tensor.data_ptr())
    if tensor.is_cuda:
        runtime().nullcuda_remember(address, value, ctypes.c_size_t(len(value)), known)
    else:
        ctypes.memmove(address, value, len(value))
