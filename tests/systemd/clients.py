"""Redis clients: clients.py PORT STREAMS RATE [CA]

Counts up on STREAMS open connections, and on RATE new ones a second, until SIGTERM. Fails at the first count that is
lost, repeated or refused. With CA it speaks TLS.
"""

import itertools
import os
import signal
import socket
import ssl
import sys
import time

port, streams, rate = map(int, sys.argv[1:4])
tls = ssl.create_default_context(cafile=sys.argv[4]) if sys.argv[4:] else None
signals = []
signal.signal(signal.SIGTERM, lambda *it: signals.append(it))


def connect():
    connection = socket.create_connection(("127.0.0.1", port), timeout=20)
    return (tls.wrap_socket(connection, server_hostname="localhost") if tls else connection).makefile("rwb")


def count(connection, key, expected):
    connection.write(f"INCR {os.getpid()}:{key}\r\n".encode())
    connection.flush()
    answer = connection.readline()
    assert answer == b":%d\r\n" % expected, f"{key}: {answer} in place of {expected}"


held = [connect() for _ in range(streams)]
for turn in itertools.count(1):
    is_last = bool(signals)
    for key, connection in enumerate(held):
        count(connection, key, turn)
    if rate:
        with connect() as connection:
            count(connection, "new", turn)
    if turn == 1:
        print("connected", flush=True)
    if is_last:
        break
    time.sleep(1 / (rate or 20))
print(f"{streams} streams kept, {turn if rate else 0} new connections answered")
