"""Usage: socketio_client.py PORT CLIENTS.

Stock Socket.IO clients, which begin by polling and then upgrade that connection. They report as the testkit's
`Clients` expects, until their input ends.
"""

import asyncio
import sys

import socketio


async def run(number: int) -> None:
    client = socketio.AsyncClient()
    connected = asyncio.Event()
    client.on("connect", connected.set)
    await client.connect(f"http://127.0.0.1:{sys.argv[1]}", wait_timeout=60)
    while True:
        await connected.wait()
        connected.clear()
        print("connected", number, await client.call("where"), flush=True)


async def main() -> None:
    running = asyncio.gather(*map(run, range(int(sys.argv[2]))))
    await asyncio.to_thread(sys.stdin.read)
    running.cancel()


asyncio.run(main())
