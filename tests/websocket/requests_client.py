"""Usage: requests_client.py PORT CLIENTS.

Stock websockets clients, each of which sends its next request as soon as it has the last reply. A request that has
been sent and gets no reply is a failure. It reports as the testkit's `Clients` expects, and exits when its input ends.
"""

import asyncio
import contextlib
import random
import sys

import websockets


async def run(number: int, stopping: asyncio.Event) -> int:
    answered = 0
    while not stopping.is_set():
        await asyncio.sleep(random.uniform(0, 0.5))
        async with websockets.connect(f"ws://127.0.0.1:{sys.argv[1]}/") as socket:
            print("connected", number, await socket.recv(), flush=True)
            # A send fails, and sends nothing, once the close frame has come.
            with contextlib.suppress(websockets.ConnectionClosed):
                while not stopping.is_set():
                    await socket.send("request")
                    try:
                        await socket.recv()
                    except websockets.ConnectionClosed:
                        print("failed", number, "a request got no reply", flush=True)
                        raise
                    answered += 1
                return answered
        print("closed", number, socket.close_code, flush=True)
    return answered


async def main() -> None:
    stopping = asyncio.Event()
    running = asyncio.gather(*(run(number, stopping) for number in range(int(sys.argv[2]))))
    await asyncio.to_thread(sys.stdin.read)
    stopping.set()
    print("succeeded", sum(await running))


asyncio.run(main())
