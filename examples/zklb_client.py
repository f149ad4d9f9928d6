#!/usr/bin/env python3
"""A zklb/1 client (docs/protocol.md): each line of stdin is one idempotent request."""

import argparse
import os
import random
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from select import select
from time import monotonic, sleep

HELLO, SEAT, KEEP, WELCOME, REFUSAL, REQUEST, REPLY, PUSH, PING, PONG, GOODBYE = range(1, 12)
STEP_TIMEOUT = 1.5  # To connect, and for each answer: a seat lapses after 5 s by default.
REPLY_TIMEOUT = 60  # Across failovers. Heartbeats cannot tell a stuck handler from a slow one.


class Link:
    """One connection to one server, which holds a seat once it is constructed."""

    def __init__(self, address, session, heartbeat):
        host, _, port = address.rpartition(":")
        self.sock = socket.create_connection((host.strip("[]"), int(port)), STEP_TIMEOUT)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.setblocking(False)
        self.address, self.heartbeat, self.max_payload = address, heartbeat, 64 * 1024
        self.inbox, self.outbox, self.welcomed = bytearray(), bytearray(), False
        self.heard = self.spoke = monotonic()
        # Version 1, ask for a seat, no ceiling, any service.
        hello = struct.pack(">4sB16sIBdH", b"ZKLB", 1, session, round(heartbeat * 1000), 1, 0, 0)
        connections, weight = self.shake(HELLO, hello, SEAT, ">II")
        self.load = (connections - 1) / max(weight, 1)

    def keep(self):
        (self.max_payload,) = self.shake(KEEP, b"", WELCOME, ">16xI")
        self.welcomed = True

    def shake(self, kind, fields, answer, layout):
        self.send(kind, fields)
        kind, fields = self.receive(monotonic() + STEP_TIMEOUT, (answer, REFUSAL))
        if kind is None:
            raise ConnectionError("the handshake timed out")
        if kind == REFUSAL:
            raise ConnectionError(f"refused: {text(fields, 17)}")
        return struct.unpack_from(layout, fields)

    def send(self, kind, fields=b""):
        self.outbox += struct.pack(">IB", 1 + len(fields), kind) + fields

    def receive(self, deadline, kinds, watch=()):
        """Write, read and ping until a frame of `kinds` comes, and return (kind, fields).

        Return (None, None) at the deadline, or as soon as a file in `watch` is readable.
        """
        while True:
            if len(self.inbox) >= 5:
                length, kind = struct.unpack_from(">IB", self.inbox)
                if kind not in kinds or not 1 <= length <= self.max_payload + 10:
                    raise ConnectionError(f"unexpected frame of kind {kind} and length {length}")
                if len(self.inbox) >= 4 + length:
                    fields = self.inbox[5 : 4 + length]
                    del self.inbox[: 4 + length]
                    self.heard = monotonic()
                    return kind, fields
            now, wake = monotonic(), deadline
            if now >= deadline:
                return None, None
            if self.welcomed:
                if not self.outbox and now >= self.spoke + self.heartbeat:
                    self.send(PING)
                ping_at = deadline if self.outbox else self.spoke + self.heartbeat
                wake = min(deadline, ping_at, self.heard + 3 * self.heartbeat)
            writers = [self.sock] if self.outbox else []
            readable, writable, _ = select([self.sock, *watch], writers, [], max(wake - now, 0))
            if writable:
                del self.outbox[: self.sock.send(self.outbox)]
                self.spoke = monotonic()
            if self.sock in readable:
                kib = len(self.inbox) // 1024
                if not (data := self.sock.recv(1 << 18)):
                    raise ConnectionError("closed by the server")
                self.inbox += data
                if len(self.inbox) // 1024 > kib:
                    self.heard = monotonic()
            elif self.welcomed and monotonic() >= self.heard + 3 * self.heartbeat:
                raise ConnectionError("silent for three heartbeats")
            elif readable:
                return None, None


def text(fields, offset):
    (size,) = struct.unpack_from(">H", fields, offset)
    return fields[offset + 2 : offset + 2 + size].decode(errors="replace")


def place(addresses, session, heartbeat, lost=None):
    """Keep the lowest of three seats at a time. The server just `lost` is the last resort."""
    others = [address for address in set(addresses) if address != lost]
    random.shuffle(others)
    rounds = [others[i : i + 3] for i in range(0, len(others), 3)] + ([[lost]] if lost else [])
    causes = []

    def ask(address):
        try:
            return Link(address, session, heartbeat)
        except (OSError, UnicodeError, struct.error) as error:
            causes.append(f"{address}: {error}")

    for batch in rounds:
        with ThreadPoolExecutor() as pool:
            seats = sorted(filter(None, pool.map(ask, batch)), key=lambda link: link.load)
        while seats:
            link = seats.pop(0)
            try:
                link.keep()
            except (OSError, struct.error) as error:
                causes.append(f"{link.address}: {error}")
                link.sock.close()
                continue
            for other in seats:
                other.sock.close()
            print(f"connected to {link.address}", file=sys.stderr)
            return link
    sys.exit(f"no server took the session ({'; '.join(causes)})")


class Session:
    """What outlives a connection: the session id, and the request that has no reply yet."""

    def __init__(self, addresses, heartbeat):
        self.terms = addresses, os.urandom(16), heartbeat
        self.link = place(*self.terms)
        self.id, self.unanswered = 0, None

    def check(self, payload):
        if len(payload) > self.link.max_payload:
            sys.exit(f"a line is over the server's limit of {self.link.max_payload} bytes")

    def transmit(self):
        if self.unanswered is not None:
            self.check(self.unanswered)
            self.link.send(REQUEST, struct.pack(">Q", self.id) + self.unanswered)

    def call(self, payload):
        self.id, self.unanswered = self.id + 1, payload
        self.transmit()
        deadline = monotonic() + REPLY_TIMEOUT
        while self.unanswered is not None:
            if monotonic() >= deadline:
                sys.exit(f"request {self.id} had no reply in {REPLY_TIMEOUT} s")
            self.step(deadline)

    def step(self, deadline, watch=()):
        """Handle at most one frame, and fail over if the connection ends."""
        try:
            kind, fields = self.link.receive(deadline, (REPLY, PUSH, PONG, GOODBYE), watch)
            if kind == GOODBYE:
                raise ConnectionError(f"goodbye: {text(fields, 1)}")
            if kind == PUSH:
                emit(b"push: " + fields)
            if kind == REPLY:
                request_id, status = struct.unpack_from(">QB", fields)
                if self.unanswered is None or request_id != self.id:
                    raise ConnectionError(f"unexpected reply to request {request_id}")
                self.unanswered = None
                if status == 0:
                    emit(fields[9:])
                else:
                    cause = "panic" if status == 2 else fields[9:].decode(errors="replace")
                    print(f"request {request_id} failed: {cause}", file=sys.stderr)
        except (OSError, struct.error) as error:
            self.link.sock.close()
            print(f"lost {self.link.address}: {error}", file=sys.stderr)
            sleep(random.uniform(0, 0.2))  # Spreads out the clients that lost the same server.
            self.link = place(*self.terms, lost=self.link.address)
            self.transmit()

    def run(self, stdin):
        line = bytearray()
        while True:
            while not select([stdin], [], [], 0)[0]:
                self.step(monotonic() + REPLY_TIMEOUT, [stdin])
            if not (data := stdin.read(1 << 16)):
                break
            *ends, rest = data.split(b"\n")
            for end in ends:
                self.call(line + end)
                line.clear()
            line += rest
            self.check(line)
        if line:
            self.call(line)


def emit(line):
    try:
        with open(1, "wb", closefd=False) as stdout:
            stdout.write(line + b"\n")
    except OSError as error:
        sys.exit(f"stdout: {error}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.error = sys.exit  # One line, without the usage.
    parser.add_argument("--heartbeat", type=float, default=2, metavar="SECONDS", help="default: 2")
    parser.add_argument("servers", nargs="+", metavar="HOST:PORT")
    args = parser.parse_args()
    if not 0.01 <= args.heartbeat <= 300:
        sys.exit("--heartbeat must be from 0.01 to 300 seconds")
    for address in args.servers:
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 65536):
            sys.exit(f"{address!r} is not HOST:PORT")
    try:
        with open(0, "rb", buffering=0) as stdin:  # Unbuffered, so that select sees all input.
            Session(args.servers, args.heartbeat).run(stdin)
    except OSError as error:
        sys.exit(f"stdin: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
