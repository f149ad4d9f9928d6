"""Sockets to the least loaded server, for any protocol."""

from __future__ import annotations

import os
import socket
from collections import deque
from contextlib import suppress

from zklb import _native
from zklb._waiting import Closeable, finish
from zklb.settings import Data, Ensemble, Path, Policy, placement

# The descriptor, the inode and the claim of each socket that another object has taken over, as `ssl` does.
_detached: deque[tuple[int, int, _native.Claim]] = deque()
# How many of those each `connect` looks at, in turn, to see whether they have been closed.
_CHECKS = 8


class _CountedSocket(socket.socket):
    """Counts in its connector's picks while it is open."""

    claim: _native.Claim | None = None

    def close(self) -> None:
        super().close()
        self.claim = None

    def detach(self) -> int:
        if self.claim is not None:
            _detached.append((self.fileno(), os.fstat(self.fileno()).st_ino, self.claim))
            self.claim = None
        return super().detach()


def _forget_closed() -> None:
    for _ in range(min(_CHECKS, len(_detached))):
        with suppress(IndexError, OSError):
            descriptor, inode, _claim = entry = _detached.popleft()
            if os.fstat(descriptor).st_ino == inode:
                _detached.append(entry)


def _adopt(descriptor: int, claim: _native.Claim, timeout: float | None) -> socket.socket:
    connection = _CountedSocket(fileno=descriptor)
    connection.claim = claim
    connection.settimeout(timeout)
    return connection


class Connector(Closeable):
    """Connects straight to the least loaded of a service's registered or observed servers. It uses no forwarders.

    A socket stays on its server and ends with it, so it is for the program to connect again.
    """

    def __init__(
        self,
        zk: str | Ensemble,
        service: str,
        *,
        policy: Policy | None = None,
        zone: str | None = None,
        connect_timeout: float | None = None,
        cache_file: Path | None = None,
    ) -> None:
        self._native = _native.Connector(placement(zk, service, policy, zone, connect_timeout, cache_file))

    def connect(self, *, key: Data | None = None) -> socket.socket:
        """Takes the place of `socket.create_connection`, or raises `ConnectError`. A `key` is for the policy "hash"."""
        _forget_closed()
        return _adopt(*self._native.connect(key).wait(), socket.getdefaulttimeout())

    async def connect_async(self, *, key: Data | None = None) -> socket.socket:
        """The socket does not block, and is for `asyncio.open_connection(sock=...)` and the like."""
        _forget_closed()
        return _adopt(*await finish(self._native.connect(key)), 0)

    def _close(self) -> _native.Operation[object]:
        return self._native.close()
