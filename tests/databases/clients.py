"""Stock clients of PostgreSQL and Redis that never reconnect: clients.py LIBRARY PORT CONNECTIONS.

Each connection sets some state of its own, and checks it with every request until stdin ends. A JSON summary follows.
"""

import asyncio
import json
import sys
import threading
from collections.abc import Callable

Request = Callable[[int], None]
SELECT = "select current_setting('app.tenant'), {}::int"


def expect(actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"got {actual!r} in place of {expected!r}")


def with_psycopg(port: int, name: str) -> Request:
    import psycopg

    connection = psycopg.connect(host="127.0.0.1", port=port, user="postgres", prepare_threshold=0)
    connection.execute("select set_config(%s, %s, false)", ["app.tenant", name])
    connection.commit()

    def request(number: int) -> None:
        expect(connection.execute(SELECT.format("%s"), [number]).fetchone(), (name, number))
        connection.commit()

    return request


def with_asyncpg(port: int, name: str) -> Request:
    import asyncpg

    run = asyncio.new_event_loop().run_until_complete
    connection = run(asyncpg.connect(host="127.0.0.1", port=port, user="postgres"))
    run(connection.execute(f"set app.tenant = '{name}'"))
    statement = run(connection.prepare(SELECT.format("$1")))
    return lambda number: expect(tuple(run(statement.fetchrow(number))), (name, number))


def with_redis(port: int, name: str, protocol: int, writes: bool) -> Request:
    import redis

    connection = redis.Connection(host="127.0.0.1", port=port, db=3, client_name=name, protocol=protocol)
    connection.connect()

    def call(*commands: tuple[str, ...]) -> list[object]:
        connection.send_packed_command(connection.pack_commands(commands))
        return [connection.read_response() for _ in commands]

    def read(_: int) -> None:
        expect(call(("GET", "home"), ("CLIENT", "GETNAME")), [b"three", name.encode()])

    def write(number: int) -> None:
        increments = [("INCR", name), ("INCR", "total")]
        if number % 2:
            expect(call(*increments)[0], number)
        else:
            replies = call(("MULTI",), *increments, ("EXEC",))[-1]
            expect(isinstance(replies, list) and replies[0], number)

    return write if writes else read


LIBRARIES: dict[str, Callable[[int, str], Request]] = {
    "psycopg": with_psycopg,
    "asyncpg": with_asyncpg,
    "resp2": lambda port, name: with_redis(port, name, 2, False),
    "resp3": lambda port, name: with_redis(port, name, 3, False),
    "resp2-writer": lambda port, name: with_redis(port, name, 2, True),
    "resp3-writer": lambda port, name: with_redis(port, name, 3, True),
}


def main() -> None:
    library, port, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    requests = [LIBRARIES[library](port, f"{library}-{index}") for index in range(count)]
    done = [0] * count
    errors: list[str] = []
    stop = threading.Event()

    def work(index: int) -> None:
        try:
            while not stop.wait(0.02):
                requests[index](done[index] + 1)
                done[index] += 1
        except Exception as error:
            errors.append(repr(error))

    for index, request in enumerate(requests):
        request(1)
        done[index] = 1
    threads = [threading.Thread(target=work, args=[index]) for index in range(count)]
    for thread in threads:
        thread.start()
    print("connected", flush=True)
    sys.stdin.read()
    stop.set()
    for thread in threads:
        thread.join()
    print(json.dumps({"done": sum(done), "errors": errors}))


main()
