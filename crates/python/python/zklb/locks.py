"""Locks, semaphores and elections."""

from __future__ import annotations

import asyncio
import queue
import sys
from contextlib import suppress
from typing import Literal, NamedTuple

from zklb import _native
from zklb._waiting import Closeable, Feed, finish
from zklb.settings import Data, Ensemble, as_ensemble

# The garbage collector would otherwise release a lock whose holder has not kept what `acquire` returned.
_unreleased: set[Held] = set()


class Held:
    """A lock, a permit or a leadership that was granted. It is kept until it is released or lost.

    The end of a `with` block releases it, and raises `LockLost` if it was lost meanwhile.
    """

    def __init__(self, native: _native.Held) -> None:
        self._native = native

    @property
    def token(self) -> int:
        """The fencing token, or a leader's term: greater than that of any earlier holder whom this one excludes."""
        return self._native.token

    @property
    def is_held(self) -> bool:
        """Never true once ZooKeeper can admit a successor. It reads a clock, and sends nothing."""
        return self._native.is_held()

    def wait_lost(self, timeout: float | None = None) -> bool:
        """Waits until it is lost or released. Returns false if the timeout passes first."""
        with suppress(queue.Empty):
            self._native.lost().wait(timeout)
        return not self.is_held

    async def wait_lost_async(self) -> None:
        await finish(self._native.lost())

    def write(self, path: str, data: Data) -> None:
        """Sets or creates a znode, in one transaction with a check that the lock is held. Else raises `LockLost`."""
        self._native.write(path, data).wait()

    async def write_async(self, path: str, data: Data) -> None:
        await finish(self._native.write(path, data))

    def release(self) -> None:
        """Waits for ZooKeeper to confirm. The release goes on if this fails or is interrupted."""
        self._forget().release().wait()

    async def release_async(self) -> None:
        await finish(self._forget().release())

    def __enter__(self) -> Held:
        return self

    async def __aenter__(self) -> Held:
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        self._forget().end_block(raised is not None).wait()

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        await finish(self._forget().end_block(raised is not None))

    def _keep(self) -> Held:
        _unreleased.add(self)
        return self

    def _forget(self) -> _native.Held:
        _unreleased.discard(self)
        return self._native


class Lock(_native.Blocks):
    """Is held for a `with` or an `async with` block. Threads and tasks may share one, and it is not reentrant.

    If the lock is lost meanwhile, the end of the block raises `LockLost`.
    """

    def acquire(self) -> Held:
        """Waits for its turn, or raises `LockTimeout`. Nothing is left in the queue if this is interrupted."""
        return Held(self._acquire().wait())._keep()

    async def acquire_async(self) -> Held:
        return Held(await finish(self._acquire()))._keep()

    async def __aenter__(self) -> Held:
        return self._begin((sys._getframe(1), id(asyncio.current_task())), await finish(self._acquire()))

    async def __aexit__(self, raised: type[BaseException] | None, *_: object) -> None:
        await finish(self._end((sys._getframe(1), id(asyncio.current_task())), raised is not None))


class Candidate(NamedTuple):
    value: bytes
    term: int


class Election:
    """An election at one path."""

    def __init__(self, locks: _native.Locks, path: str) -> None:
        self._locks = locks
        self._path = path

    def campaign(self, value: Data = b"", *, timeout: float | None = None) -> Lock:
        """The leadership, as a lock. Others can read `value`, such as the leader's address."""
        return Lock(self._locks.leadership(self._path, value), timeout, Held)

    def candidates(self) -> list[Candidate]:
        """In the order in which they will lead. The first is the leader."""
        return [Candidate(*it) for it in self._locks.candidates(self._path).wait()]

    async def candidates_async(self) -> list[Candidate]:
        return [Candidate(*it) for it in await finish(self._locks.candidates(self._path))]

    def leaders(self) -> Feed[Candidate | None]:
        """The leader now, and then each change. It may lag, so a process must not act as leader because of it."""
        return Feed(self._locks.leaders(self._path), lambda it: None if it is None else Candidate(*it))


class Locks(Closeable):
    """One ZooKeeper session for any number of locks. To close it is to lose them all.

    `naming` says whose locks ours share a path with. `id` tells an operator who holds one, by default `hostname:pid`.
    A `timeout` bounds the wait for other holders, and 0 only tries.
    """

    def __init__(
        self, zk: str | Ensemble, *, naming: Literal["curator", "kazoo"] = "curator", id: str | None = None
    ) -> None:
        self._native = _native.Locks(as_ensemble(zk), naming, id)

    def mutex(self, path: str, *, timeout: float | None = None) -> Lock:
        return Lock(self._native.mutex(path), timeout, Held)

    def read_lock(self, path: str, *, timeout: float | None = None) -> Lock:
        return Lock(self._native.read_lock(path), timeout, Held)

    def write_lock(self, path: str, *, timeout: float | None = None) -> Lock:
        return Lock(self._native.write_lock(path), timeout, Held)

    def semaphore(self, path: str, permits: int, *, timeout: float | None = None) -> Lock:
        """One permit. All users of the path must agree on the number of `permits`."""
        return Lock(self._native.semaphore(path, permits), timeout, Held)

    def election(self, path: str) -> Election:
        return Election(self._native, path)

    def _close(self) -> _native.Operation[object]:
        return self._native.close()
