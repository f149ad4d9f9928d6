"""Usage: callers.py grpcio|asyncpg PORT RATE...

One connection for each RATE, which makes so many calls a second until the input ends. It prints
"call CLIENT SERVER_PORT MICROSECONDS" for each, with the port 0 for one that has failed.
"""

import asyncio
import random
import sys
import time
from collections.abc import Awaitable, Callable

import asyncpg
import grpc

DEADLINE = 5
Call = Callable[[], Awaitable[int]]


async def open_grpcio(port: int) -> Call:
    # Without this option, the channels of one process would share one connection.
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.use_local_subchannel_pool", 1)])

    async def call() -> int:
        return int(await channel.unary_unary("/test.Work/Call")(b"", timeout=DEADLINE))

    return call


async def open_asyncpg(port: int) -> Call:
    connection = await asyncpg.connect(host="127.0.0.1", port=port, user="postgres", ssl=False)
    turn = asyncio.Lock()

    async def call() -> int:
        async with turn:
            return int(await connection.fetchval("select inet_server_port(), pg_sleep(0.01)"))

    return call


async def report(client: int, call: Call) -> None:
    began = time.monotonic()
    try:
        server = await call()
    except Exception as error:
        print(*repr(error).split(), file=sys.stderr)
        server = 0
    print("call", client, server, round((time.monotonic() - began) * 1e6), flush=True)


async def run(client: int, call: Call, rate: float, stopping: asyncio.Event) -> None:
    """A call does not wait for the one before it, so a slow server gets no fewer."""
    due = time.monotonic() + random.random() / rate
    async with asyncio.TaskGroup() as calls:
        while not stopping.is_set():
            await asyncio.sleep(due - time.monotonic())
            due += 1 / rate
            calls.create_task(report(client, call))


async def main() -> None:
    library, port, *rates = sys.argv[1:]
    connect = {"grpcio": open_grpcio, "asyncpg": open_asyncpg}[library]
    stopping = asyncio.Event()
    async with asyncio.TaskGroup() as clients:
        for client, rate in enumerate(rates):
            clients.create_task(run(client, await connect(int(port)), float(rate), stopping))
        await asyncio.to_thread(sys.stdin.read)
        stopping.set()


asyncio.run(main())
