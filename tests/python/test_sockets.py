"""Servers that register themselves, and sockets to the least loaded of them."""

import asyncio
import gc
import json
import socket
import unittest
from collections import Counter
from typing import Any

import zklb
from support import DEADLINE, ZK, Case, eventually


class Sockets(Case):
    def setUp(self) -> None:
        super().setUp()
        self.connector = self.enterContext(zklb.Connector(ZK, self.name, connect_timeout=DEADLINE))

    def servers(self) -> dict[int, Any]:
        """What `zklb status` says of each port."""
        status = json.loads(self.command("zklb", "status", "--json", "--service", self.name).communicate()[0])
        return {server["port"]: server for server in status["servers"]}

    def serve(self) -> tuple[int, zklb.Registration]:
        """Registers a port whose connections wait in its backlog."""
        port = self.enterContext(socket.create_server(("127.0.0.1", 0), backlog=128)).getsockname()[1]
        registration = zklb.register(ZK, self.name, port, host="127.0.0.1", drain_timeout=DEADLINE)
        eventually("the record", lambda: self.servers().get(port, {}).get("state") == "up")
        return port, registration

    async def test_sockets_go_to_the_least_loaded_also_when_another_object_takes_them_over(self) -> None:
        ports = [self.serve()[0] for _ in range(3)]
        gc.collect()
        sockets = [socket.create_connection(("127.0.0.1", ports[0])) for _ in range(10)]
        eventually("the count", lambda: self.servers()[ports[0]]["connections"] == 10)
        connector = self.enterContext(zklb.Connector(ZK, self.name))
        sockets += [connector.connect() for _ in range(10)]
        sockets += [socket.socket(fileno=connector.connect().detach()) for _ in range(15)]
        sockets += [await connector.connect_async() for _ in range(10)]
        counts = Counter(self.enterContext(it).getpeername()[1] for it in sockets)
        self.assertLessEqual(max(counts.values()) - min(counts.values()), 3, counts)
        self.assertEqual((sockets[10].getblocking(), sockets[-1].getblocking()), (True, False))

    async def test_closing_a_registration_drains_its_server(self) -> None:
        port, registration = self.serve()
        with self.connector.connect():
            eventually("the count", lambda: self.servers()[port]["connections"] == 1)
            closing = asyncio.create_task(registration.close_async())
            await asyncio.to_thread(eventually, "the drain", lambda: self.servers()[port]["state"] == "draining")
            self.assertFalse(closing.done())
        await closing
        self.assertEqual(self.servers(), {})

    def test_no_server_is_a_connection_error(self) -> None:
        connector = self.enterContext(zklb.Connector(ZK, self.name, connect_timeout=0.5))
        self.assertRaises(ConnectionError, connector.connect)


unittest.main()
