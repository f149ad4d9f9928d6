"""Usage: client.py PORT CHANNELS [CA_FILE].

Stock grpcio channels, each of which makes two unary calls a second and always has a streaming call open.
It reports as the testkit's `Clients` expects, and finishes its calls when its input ends.
"""

import asyncio
import random
import sys
from pathlib import Path

import grpc

PAUSE = 0.5
# Without this, the channels of one process would share one connection. It changes no retry or backoff.
OPTIONS = [("grpc.use_local_subchannel_pool", 1)]

stopping = False
succeeded = 0


def open_channel():
    target = f"127.0.0.1:{sys.argv[1]}"
    if len(sys.argv) > 3:
        credentials = grpc.ssl_channel_credentials(Path(sys.argv[3]).read_bytes())
        return grpc.aio.secure_channel(target, credentials, OPTIONS)
    return grpc.aio.insecure_channel(target, OPTIONS)


async def run(client):
    connections = set()

    def note(reply):
        connection = reply[2:].decode()
        if connection not in connections:
            connections.add(connection)
            print("connected", client, connection.split()[0], flush=True)

    async def unary():
        note(await channel.unary_unary("/test.Where/Unary")(b""))
        await asyncio.sleep(PAUSE)

    async def stream():
        call = channel.stream_stream("/test.Where/Stream")()
        for _ in range(2):
            await call.write(b"")
            note(await call.read())
            await asyncio.sleep(PAUSE)
        await call.done_writing()
        assert await call.read() is grpc.aio.EOF and await call.code() == grpc.StatusCode.OK

    async def repeat(call):
        global succeeded
        await asyncio.sleep(random.uniform(0, PAUSE))
        while not stopping:
            try:
                await call()
                succeeded += 1
            except Exception as error:
                print("failed", client, call.__name__, *repr(error).split(), flush=True)
                await asyncio.sleep(PAUSE)

    async with open_channel() as channel:
        await asyncio.gather(repeat(unary), repeat(stream))


async def main():
    global stopping
    running = asyncio.gather(*map(run, range(int(sys.argv[2]))))
    await asyncio.to_thread(sys.stdin.read)
    stopping = True
    await running
    print("succeeded", succeeded)


asyncio.run(main())
