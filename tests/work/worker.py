"""Usage: worker.py PORT MILLISECONDS WORKERS [MAX_CONNECTION_AGE_MS].

A stock grpcio server that takes so long for a call, serves so many at once, and answers with its port.
With 0 milliseconds every call fails at once.
"""

import asyncio
import sys

import grpc


async def main() -> None:
    port, milliseconds, count, *ages = sys.argv[1:]
    workers = asyncio.Semaphore(int(count))

    async def unary(_request: bytes, context: grpc.aio.ServicerContext) -> bytes:
        if milliseconds == "0":
            await context.abort(grpc.StatusCode.INTERNAL, "out of order")
        async with workers:
            await asyncio.sleep(int(milliseconds) / 1000)
        return port.encode()

    server = grpc.aio.server(options=[("grpc.max_connection_age_ms", int(age)) for age in ages])
    methods = {"Call": grpc.unary_unary_rpc_method_handler(unary)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Work", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


asyncio.run(main())
