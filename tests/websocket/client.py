"""Usage: client.py PORT CLIENTS.

Stock websockets clients, which arrive over 2 s, have a message echoed every few seconds, and pause for 1 to 3 s
before they reconnect. It reports as the testkit's `Clients` expects, and exits when its input ends.
"""

import asyncio
import os
import random
import sys

import websockets

succeeded = 0


async def converse(client, socket):
    global succeeded
    print("connected", client, await socket.recv(), flush=True)
    while True:
        await socket.send("hello")
        assert await socket.recv() == "hello"
        succeeded += 1
        try:
            unasked = await asyncio.wait_for(socket.recv(), random.uniform(2, 6))
            raise AssertionError(unasked)
        except asyncio.TimeoutError:
            pass


async def run(client):
    await asyncio.sleep(random.uniform(0, 2))
    while True:
        try:
            async with websockets.connect(f"ws://127.0.0.1:{sys.argv[1]}/") as socket:
                await converse(client, socket)
        except websockets.ConnectionClosed:
            print("closed", client, socket.close_code, flush=True)
        except Exception as error:
            print("failed", client, repr(error), flush=True)
        await asyncio.sleep(random.uniform(1, 3))


async def main():
    _running = asyncio.gather(*map(run, range(int(sys.argv[2]))))
    await asyncio.to_thread(sys.stdin.read)
    print("succeeded", succeeded, flush=True)
    os._exit(0)


asyncio.run(main())
