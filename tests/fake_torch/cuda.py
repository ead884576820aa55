"""How `torch.cuda` starts, and its allocator's figures. GPUS says how many there are."""

import os

_initialized, _queued, live = False, [], [0]


def _is_compiled():
    return True


def _is_in_bad_fork():
    return False


def _count():
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == "" and "ROCM" not in os.environ
    return 0 if hidden else int(os.environ.get("GPUS", 0))


def is_available():
    return _is_compiled() and _count() > 0


def device_count():
    return _count() if _is_compiled() else 0


def is_initialized():
    return _initialized


def _lazy_call(call):
    _queued.append(call)


def _lazy_init():
    global _initialized
    if _initialized or _is_in_bad_fork():
        return
    if not _count():
        raise RuntimeError("No CUDA GPUs are available")
    for call in _queued:
        call()
    _initialized = True


init = _lazy_init


def allocate(size):
    _lazy_init()
    live[0] += size * (os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1")


def memory_stats_as_nested_dict(gpu):
    sizes = dict.fromkeys(["allocated_bytes", "reserved_bytes", "segment"], live[0])
    sizes["inactive_split_bytes"] = 0
    return {"num_ooms": 0, **{k: {"all": {"current": n, "peak": n}} for k, n in sizes.items()}}


def memory_reserved(gpu):
    return live[0]


max_memory_reserved = max_memory_allocated = memory_allocated = memory_reserved


def synchronize(gpu):
    assert live[0]


def empty_cache():
    pass


def memory_snapshot():
    return []


def mem_get_info(gpu):
    return 1 << 30, 1 << 30


def get_device_name(gpu):
    return "small"
