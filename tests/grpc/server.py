"""Usage: server.py PORT [MAX_CONNECTION_AGE_MS].

A stock grpcio server. Both methods of test.Where answer each message with "PORT PEER", which names the
server and the connection. Messages are protobuf's StringValue. SIGTERM stops it gracefully.
It listens on loopback, or on the address in the variable BIND.
"""

import asyncio
import os
import signal
import sys

import grpc

port = sys.argv[1]


def answer(context):
    text = f"{port} {context.peer()}".encode()
    return bytes([0x0A, len(text)]) + text


async def unary(_request, context):
    return answer(context)


async def stream(requests, context):
    async for _ in requests:
        yield answer(context)


async def main():
    server = grpc.aio.server(options=[("grpc.max_connection_age_ms", int(age)) for age in sys.argv[2:]])
    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Stream": grpc.stream_stream_rpc_method_handler(stream),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Where", methods)])
    server.add_insecure_port(f"{os.environ.get('BIND', '127.0.0.1')}:{port}")
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    await server.start()
    await stopping.wait()
    await server.stop(grace=10)


asyncio.run(main())
