"""A store for a rank that is alone. It never waits, and makes up the id that NCCL gave rank 0."""

from __future__ import annotations

from typing import Any

_UNIQUE_ID = bytes(128)
# PyTorch's own threads would ask the store for news of other ranks, even while Python exits.
QUIET_THREADS = dict.fromkeys(
    ("TORCH_NCCL_ENABLE_MONITORING", "TORCH_NCCL_DUMP_ON_TIMEOUT", "TORCH_NCCL_PROPAGATE_ERROR"),
    "0",
)


def open_store(distributed: Any) -> Any:
    """Keep a reference to it: one from C++ alone does not keep its methods alive."""
    values: dict[str, bytes] = {}

    class LoneStore(distributed.Store):  # type: ignore[misc]
        def set(self, key: str, value: str | bytes) -> None:
            values[key] = value.encode() if isinstance(value, str) else value

        def get(self, key: str) -> bytes:
            return values.get(key, _UNIQUE_ID)

        def add(self, key: str, amount: int) -> int:
            self.set(key, str(total := int(values.get(key, 0)) + amount))
            return total

        def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
            if values.get(key, b"") == (
                expected.encode() if isinstance(expected, str) else expected
            ):
                self.set(key, desired)
            return values.get(key, b"")

        def check(self, keys: list[str]) -> bool:
            return all(key in values for key in keys)

        def delete_key(self, key: str) -> bool:
            return values.pop(key, None) is not None

        def num_keys(self) -> int:
            return len(values)

        def wait(self, *keys_and_timeout: object) -> None:
            pass

        def clone(self) -> Any:
            return self

    return LoneStore()


def stop_waiting_for_workers(store_class: Any) -> None:
    """A TCPStore that the program opens itself would wait for every rank to connect."""
    initialise = store_class.__init__
    place = 5  # of wait_for_workers among its arguments

    def __init__(store: Any, *args: Any, **kwargs: Any) -> None:
        if len(args) > place:
            initialise(store, *args[:place], False, *args[place + 1 :], **kwargs)
        else:
            initialise(store, *args, **{**kwargs, "wait_for_workers": False})

    store_class.__init__ = __init__
