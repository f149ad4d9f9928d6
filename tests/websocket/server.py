"""Usage: server.py PORT.

A stock websockets server, which greets each client with its port and then echoes. Plain HTTP gets a page.
"""

import asyncio
import sys
from http import HTTPStatus

import websockets

port = sys.argv[1]


async def page(_path, headers):
    if "Upgrade" not in headers:
        return HTTPStatus.OK, [("Content-Type", "text/html")], b"<h1>plain HTTP</h1>"


async def echo(socket):
    try:
        await socket.send(port)
        async for message in socket:
            await socket.send(message)
    except websockets.ConnectionClosed:
        pass


async def main():
    async with websockets.serve(echo, "127.0.0.1", int(port), process_request=page):
        await asyncio.Future()


asyncio.run(main())
