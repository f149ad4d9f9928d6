"""Usage: slow_server.py PORT.

A stock websockets server, which greets each client with its port and then echoes each message after 200 ms.
"""

import asyncio
import contextlib
import sys

import websockets

PORT = sys.argv[1]


async def serve(socket: websockets.WebSocketServerProtocol) -> None:
    with contextlib.suppress(websockets.ConnectionClosed):
        await socket.send(PORT)
        async for message in socket:
            await asyncio.sleep(0.2)
            await socket.send(message)


async def main() -> None:
    async with websockets.serve(serve, "127.0.0.1", int(PORT)):
        await asyncio.Future()


asyncio.run(main())
