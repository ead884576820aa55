"""Whether data is about to leave this machine."""

from __future__ import annotations

import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys
from typing import Tuple
from urllib.parse import urlsplit

Address = Tuple[str, int]

_NAME_SERVICE = 53
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


def leaves_this_machine(address: Address) -> bool:
    """Looking up a name does not count. A local proxy does, since it passes the data on."""
    return address[1] != _NAME_SERVICE and (address[1] in _proxy_ports() or not _is_own(address[0]))


def unpack_address(data: bytes) -> Address | None:
    """From a `struct sockaddr`."""
    family, port = int.from_bytes(data[:2], sys.byteorder), int.from_bytes(data[2:4], "big")
    if family == socket.AF_INET and len(data) >= 8:
        return socket.inet_ntop(family, data[4:8]), port
    if family == socket.AF_INET6 and len(data) >= 24:
        return socket.inet_ntop(family, data[8:24]), port
    return None


def is_a_stream(descriptor: str) -> bool:
    """Connecting a datagram socket sends nothing: programs do it to learn their own address."""
    with contextlib.suppress(OSError):
        return not os.getxattr(descriptor, "system.sockprotoname").startswith(b"UDP")
    return True


class Peers:
    """The other ends of a program's sockets."""

    def __init__(self) -> None:
        self._known: dict[str, Address | None] = {}

    def forget(self) -> None:
        self._known.clear()

    def of(self, descriptor: str) -> Address | None:
        """`descriptor` is its link in /proc."""
        name = os.readlink(descriptor)
        if not name.startswith("socket:["):
            return None
        if name not in self._known:
            self._known[name] = _find_peer(descriptor.rpartition("/fd/")[0], name[8:-1])
        return self._known[name]


def _find_peer(process: str, inode: str) -> Address | None:
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(FileNotFoundError), open(f"{process}/net/{table}") as rows:
            for fields in map(str.split, rows):
                if fields[9] == inode:
                    host, port = fields[2].split(":")
                    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
                    packed = struct.pack(f"={len(words)}I", *words)
                    return str(ipaddress.ip_address(packed)), int(port, 16)
    return None


@functools.lru_cache(maxsize=256)
def _is_own(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:  # a name, which only Python's own hooks report
        return host in ("", "localhost", socket.gethostname())
    address = getattr(address, "ipv4_mapped", None) or address
    if address.is_loopback or address.is_unspecified or address.is_multicast:
        return not address.is_multicast
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family) as trial:
        trial.bind((str(address), 0))  # only an address of this machine can be bound
        return True
    return False


def _proxy_ports() -> set[int | None]:
    ports = set()
    for name in (*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES)):
        with contextlib.suppress(ValueError):
            ports.add(urlsplit(f"//{os.environ.get(name, '').rpartition('//')[2]}").port)
    return ports
