"""Usage: httpx_client.py PORT CLIENTS overlapping|occasional.

Stock httpx clients of tests/grpc/server.py, each with one HTTP/2 connection. Their calls either overlap, so that one
is always open, or come once a second. It reports as the testkit's `Clients` expects, and finishes its calls when its
input ends.
"""

import asyncio
import random
import sys
from collections.abc import AsyncIterator

import httpx

URL = f"http://127.0.0.1:{sys.argv[1]}/test.Where/Stream"
HEADERS = {"content-type": "application/grpc", "te": "trailers"}
# For each task of a client, how long its calls take and how long it pauses between them.
TASKS = {"overlapping": [(0.5, 0.0), (0.7, 0.0)], "occasional": [(0.0, 1.0)]}[sys.argv[3]]


async def empty_message(duration: float) -> AsyncIterator[bytes]:
    yield bytes(5)
    await asyncio.sleep(duration)


async def run(number: int, stopping: asyncio.Event) -> int:
    connections: set[str] = set()

    async def repeat(client: httpx.AsyncClient, duration: float, pause: float) -> int:
        succeeded = 0
        await asyncio.sleep(random.uniform(0, 0.5))
        while not stopping.is_set():
            try:
                response = await client.post(URL, headers=HEADERS, content=empty_message(duration))
            except Exception as error:
                print("failed", number, repr(error), flush=True)
                await asyncio.sleep(0.5)
                continue
            succeeded += 1
            connection = response.content[7:].decode()
            if connection not in connections:
                connections.add(connection)
                print("connected", number, connection.split()[0], flush=True)
            await asyncio.sleep(pause)
        return succeeded

    async with httpx.AsyncClient(http1=False, http2=True, timeout=60, verify=False, trust_env=False) as client:
        return sum(await asyncio.gather(*(repeat(client, *task) for task in TASKS)))


async def main() -> None:
    stopping = asyncio.Event()
    running = asyncio.gather(*(run(number, stopping) for number in range(int(sys.argv[2]))))
    await asyncio.to_thread(sys.stdin.read)
    stopping.set()
    print("succeeded", sum(await running))


asyncio.run(main())
