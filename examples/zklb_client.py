#!/usr/bin/env python3
"""A zklb/1 client (docs/reference/protocol.md): each line of stdin is one request."""

import argparse
import math
import os
import random
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from select import select
from time import monotonic, sleep

HELLO, SEAT, KEEP, WELCOME, REFUSAL, REQUEST, REPLY, PUSH = range(1, 9)
PING, PONG, GOODBYE, STATE, MOVE, LEAVE, STAY = range(9, 16)
IN_SESSION = REPLY, PUSH, PONG, GOODBYE, STATE, MOVE
STATUSES_WITHOUT_MESSAGE = {2: "panic", 4: "overloaded", 5: "too late"}
STEP_TIMEOUT = 1.5  # To connect, and for each answer: a seat lapses after 5 s by default.
REPLY_TIMEOUT = 60  # Across failovers. Heartbeats cannot tell a stuck handler from a slow one.


class Goodbye(ConnectionError):
    """The server has ended the session in order, so a request that has no reply did not run."""


class Link:
    """One connection to one server, which holds a seat once it is constructed.

    A seat is a reservation: the server counts us and tells its load, but opens no session until we keep the seat.
    """

    def __init__(self, address, session, heartbeat):
        host, _, port = address.rpartition(":")
        self.sock = socket.create_connection((host.strip("[]"), int(port)), STEP_TIMEOUT)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.setblocking(False)
        self.address = address
        self.heartbeat = heartbeat
        self.max_payload = 64 * 1024
        self.inbox = bytearray()
        self.outbox = bytearray()
        self.welcomed = False
        self.heard_at = self.sent_at = monotonic()
        hello = struct.pack(">4sB16sI", b"ZKLB", 1, session, round(heartbeat * 1000))
        hello += struct.pack(">BdHHHB", 1, math.inf, 0, 0, 0, 0)  # A seat, at any load, of any service.
        connections, weight, ramp = self.handshake_step(HELLO, hello, SEAT, ">IIB")
        self.capacity = max(weight * ramp, 1) / 100
        self.load = (connections - 1) / self.capacity

    def keep(self, state):
        fields = struct.pack(">H", len(state)) + state
        (self.max_payload,) = self.handshake_step(KEEP, fields, WELCOME, ">17xI")
        self.welcomed = True

    def handshake_step(self, kind, fields, answer, layout):
        self.send(kind, fields)
        kind, fields = self.receive(monotonic() + STEP_TIMEOUT, (answer, REFUSAL))
        if kind is None:
            raise ConnectionError("the handshake timed out")
        if kind == REFUSAL:
            raise ConnectionError(f"refused: {text(fields, 18)}")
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
                if kind not in kinds or not 1 <= length <= self.max_payload + 13:
                    raise ConnectionError(f"unexpected frame of kind {kind} and length {length}")
                if len(self.inbox) >= 4 + length:
                    fields = self.inbox[5 : 4 + length]
                    del self.inbox[: 4 + length]
                    self.heard_at = monotonic()
                    return kind, fields
            now = monotonic()
            wake = deadline
            if now >= deadline:
                return None, None
            if self.welcomed:
                if not self.outbox and now >= self.sent_at + self.heartbeat:
                    self.send(PING)
                ping_at = deadline if self.outbox else self.sent_at + self.heartbeat
                wake = min(deadline, ping_at, self.heard_at + 3 * self.heartbeat)
            writers = [self.sock] if self.outbox else []
            readable, writable, _ = select([self.sock, *watch], writers, [], max(wake - now, 0))
            if writable:
                del self.outbox[: self.sock.send(self.outbox)]
                self.sent_at = monotonic()
            if self.sock in readable:
                kib = len(self.inbox) // 1024
                if not (data := self.sock.recv(1 << 18)):
                    raise ConnectionError("closed by the server")
                self.inbox += data
                if len(self.inbox) // 1024 > kib:
                    self.heard_at = monotonic()
            elif self.welcomed and monotonic() >= self.heard_at + 3 * self.heartbeat:
                raise ConnectionError("silent for three heartbeats")
            elif readable:
                return None, None


def length_prefixed(fields, offset):
    (size,) = struct.unpack_from(">H", fields, offset)
    return bytes(fields[offset + 2 : offset + 2 + size])


def text(fields, offset):
    return length_prefixed(fields, offset).decode(errors="replace")


class Session:
    """What outlives a connection: the session id, its state, and the request without a reply."""

    def __init__(self, addresses, heartbeat, idempotent: bool):
        self.idempotent = idempotent
        self.failures = 0
        self.addresses = set(addresses)
        self.session_id = os.urandom(16)
        self.heartbeat = heartbeat
        self.id = 0  # Of the latest request.
        self.unanswered = None
        self.state = b""
        self.offer = None
        self.place()

    def seats(self, addresses, causes):
        """Ask three servers at a time, and yield their seats, the lowest first."""

        def ask(address):
            try:
                return Link(address, self.session_id, self.heartbeat)
            except (OSError, UnicodeError, struct.error) as error:
                causes.append(f"{address}: {error}")

        addresses = random.sample(list(addresses), len(addresses))
        for i in range(0, len(addresses), 3):
            with ThreadPoolExecutor() as pool:
                seats = list(filter(None, pool.map(ask, addresses[i : i + 3])))
            try:
                yield from sorted(seats, key=lambda seat: seat.load)
            finally:
                for seat in seats:
                    if not seat.welcomed:
                        seat.sock.close()

    def take(self, seat):
        seat.keep(self.state)
        self.link = seat
        self.offer = None
        print(f"connected to {seat.address}", file=sys.stderr)

    def place(self, lost=frozenset()):
        """Keep the lowest seat. The server just `lost` is the last resort."""
        causes = []
        for addresses in self.addresses - lost, lost:
            with closing(self.seats(addresses, causes)) as seats:
                for seat in seats:
                    try:
                        return self.take(seat)
                    except (OSError, struct.error) as error:
                        causes.append(f"{seat.address}: {error}")
        sys.exit(f"no server took the session ({'; '.join(causes)})")

    def move(self):
        """Answer the server's offer to move. No request is outstanding, so none can be lost."""
        level, load = self.offer
        self.offer = None
        with closing(self.seats(self.addresses - {self.link.address}, [])) as seats:
            seat = next((s for s in seats if s.load < min(level, load - 0.5 / s.capacity)), None)
            if seat is None:
                return self.link.send(STAY, b"\0")
            self.link.send(LEAVE)
            while True:
                kind, fields = self.link.receive(math.inf, IN_SESSION)
                if kind == GOODBYE:
                    self.link.sock.close()
                    return self.take(seat)
                self.handle(kind, fields)

    def check(self, payload):
        if len(payload) > self.link.max_payload:
            sys.exit(f"a line is over the server's limit of {self.link.max_payload} bytes")

    def transmit(self):
        if self.unanswered is not None:
            self.check(self.unanswered)
            self.link.send(REQUEST, struct.pack(">QI", self.id, 0) + self.unanswered)

    def call(self, payload):
        self.id += 1
        self.unanswered = payload
        self.transmit()
        deadline = monotonic() + REPLY_TIMEOUT
        while self.unanswered is not None:
            if monotonic() >= deadline:
                sys.exit(f"request {self.id} had no reply in {REPLY_TIMEOUT} s")
            self.step(deadline)

    def handle(self, kind, fields):
        if kind == GOODBYE:
            raise Goodbye(f"goodbye: {text(fields, 1)}")
        if kind == PUSH:
            emit(b"push: " + fields)
        if kind == STATE:
            self.state = length_prefixed(fields, 0)
        if kind == MOVE:
            self.offer = struct.unpack_from(">dd", fields)
        if kind == REPLY:
            request_id, status = struct.unpack_from(">QB", fields)
            if self.unanswered is None or request_id != self.id:
                raise ConnectionError(f"unexpected reply to request {request_id}")
            self.unanswered = None
            if status == 0:
                emit(fields[9:])
            else:
                self.fail(STATUSES_WITHOUT_MESSAGE.get(status) or fields[9:].decode(errors="replace"))

    def fail(self, cause: str) -> None:
        self.failures += 1
        print(f"request {self.id} failed: {cause}", file=sys.stderr)

    def step(self, deadline, watch=()):
        """Handle at most one frame, and fail over if the connection ends."""
        try:
            self.handle(*self.link.receive(deadline, IN_SESSION, watch))
            if self.offer and self.unanswered is None:
                self.move()
        except (OSError, struct.error) as error:
            self.link.sock.close()
            print(f"lost {self.link.address}: {error}", file=sys.stderr)
            may_have_run = self.unanswered is not None and not isinstance(error, Goodbye)
            if may_have_run and not self.idempotent:
                self.unanswered = None
                self.fail("its server was lost, and it may have run")
            sleep(random.uniform(0, 0.2))  # Spreads out the clients that lost the same server.
            self.place(lost={self.link.address})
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
        if self.failures:
            sys.exit(f"{self.failures} of the requests failed")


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
    parser.add_argument("--idempotent", action="store_true", help="send a line again if its reply is lost")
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
            Session(args.servers, args.heartbeat, args.idempotent).run(stdin)
    except OSError as error:
        sys.exit(f"stdin: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
