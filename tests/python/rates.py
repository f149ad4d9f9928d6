"""Usage: rates.py WORKLOAD LIBRARY SECONDS [GRPC_PORT]. Prints how many operations it made a second."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import zklb
from kazoo.client import KazooClient
from support import SERVICE, ZK

workload, library, span = sys.argv[1], sys.argv[2], float(sys.argv[3])
GRPC_METHOD = "/test.Load/Fill"
SESSIONS = 8


def repeat(operation: Callable[[], object]) -> float:
    operation()
    began, count = time.monotonic(), 0
    while (took := time.monotonic() - began) < span:
        operation()
        count += 1
    return count / took


async def repeat_async(operation: Callable[[], Awaitable[object]]) -> float:
    await operation()
    began, count = time.monotonic(), 0
    while (took := time.monotonic() - began) < span:
        await operation()
        count += 1
    return count / took


def contender() -> Callable[[], None]:
    if library == "zklb":
        lock = zklb.Locks(ZK).mutex("/bench/python")
    else:
        kazoo = KazooClient(ZK)
        kazoo.start()
        lock = kazoo.Lock("/bench/kazoo")

    def hold() -> None:
        with lock:
            pass

    return hold


def hand_offs() -> float:
    with ThreadPoolExecutor(SESSIONS) as pool:
        return sum(pool.map(repeat, [contender() for _ in range(SESSIONS)]))


def payload(size: int) -> bytes:
    """A request whose reply has `size` bytes. A session echoes it, and gRPC only names the size in a StringValue."""
    return bytes(size) if library == "zklb" else b"\x0a%c%d" % (len(str(size)), size)


def calls(request: bytes) -> float:
    if library == "zklb":
        return repeat(partial(zklb.Client(ZK, SERVICE).connect().call, request))
    with grpc.insecure_channel(f"127.0.0.1:{sys.argv[4]}") as channel:
        return repeat(partial(channel.unary_unary(GRPC_METHOD), request))


async def calls_async(request: bytes, tasks: int) -> float:
    if library == "zklb":
        call = (await zklb.Client(ZK, SERVICE).connect_async()).call_async
    else:
        call = grpc.aio.insecure_channel(f"127.0.0.1:{sys.argv[4]}").unary_unary(GRPC_METHOD)
    return sum(await asyncio.gather(*(repeat_async(partial(call, request)) for _ in range(tasks))))


WORKLOADS: dict[str, Callable[[], float]] = {
    "hand-offs": hand_offs,
    "calls": lambda: calls(payload(64)),
    "large-calls": lambda: calls(payload(1_000_000)),
    "asyncio-calls": lambda: asyncio.run(calls_async(payload(64), 1)),
    "concurrent-calls": lambda: asyncio.run(calls_async(payload(64), 64)),
}
print(WORKLOADS[workload]())
