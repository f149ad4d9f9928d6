"""Waiting for the native module's operations and feeds, by blocking or in asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from zklb import _native

T = TypeVar("T")
C = TypeVar("C", bound="Closeable")


class _Dispatcher:
    """Wakes the tasks of one event loop whose operations can go on."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups = _native.Wakeups()
        self.waiters: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self._wake)

    def _wake(self) -> None:
        for key in self.wakeups.take():
            waiter = self.waiters.pop(key, None)
            if waiter is not None and not waiter.done():
                waiter.set_result(None)


_dispatchers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Dispatcher] = WeakKeyDictionary()


async def finish(operation: _native.Operation[T]) -> T:
    """Runs the operation on the event loop, and cancels it with the task."""
    loop = asyncio.get_running_loop()
    dispatcher = _dispatchers.get(loop) or _dispatchers.setdefault(loop, _Dispatcher(loop))
    key = id(operation)
    try:
        while (result := operation.poll(dispatcher.wakeups, key)) is None:
            dispatcher.waiters[key] = waiter = loop.create_future()
            await waiter
    except BaseException:
        dispatcher.waiters.pop(key, None)
        operation.cancel()
        raise
    return result[0]


class Closeable:
    """Is closed at the end of a `with` or an `async with` block."""

    def _close(self) -> _native.Operation[object]:
        raise NotImplementedError

    def close(self) -> None:
        self._close().wait()

    async def close_async(self) -> None:
        await finish(self._close())

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self: C) -> C:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()


class Feed(Generic[T]):
    """Items that arrive over time, for `for` or `async for`. After an error, each read raises it again."""

    def __init__(self, native: _native.Feed, convert: Callable[[Any], T]) -> None:
        self._native = native
        self._convert = convert

    def next(self, timeout: float | None = None) -> T:
        """Like `next(feed)`, but raises `queue.Empty` if no item comes in time. None is lost by that."""
        if (item := self._native.next().wait(timeout)) is None:
            raise StopIteration
        return self._convert(item[0])

    def close(self) -> None:
        """Gives up the rest, as dropping the feed does. To read on is then an error."""
        self._native.close()

    def __iter__(self) -> Feed[T]:
        return self

    def __next__(self) -> T:
        return self.next()

    def __aiter__(self) -> Feed[T]:
        return self

    async def __anext__(self) -> T:
        if (item := await finish(self._native.next())) is None:
            raise StopAsyncIteration
        return self._convert(item[0])
