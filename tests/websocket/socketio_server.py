"""Usage: socketio_server.py PORT.

A stock Socket.IO server, which answers the event "where" with its port.
"""

import sys

import socketio
from aiohttp import web

port = sys.argv[1]


async def where(_session: str) -> str:
    return port


server = socketio.AsyncServer(async_mode="aiohttp")
server.on("where", where)
application = web.Application()
server.attach(application)
web.run_app(application, host="127.0.0.1", port=int(port), print=None)
