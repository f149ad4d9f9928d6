"""Sessions on the two servers of tests/suite/python.rs, and on real `work-server`s."""

import asyncio
import os
import pickle
import signal
import unittest
from concurrent.futures import ThreadPoolExecutor

import zklb
from support import DEADLINE, SERVICE, ZK, Case, free_port

PKI = os.environ["PKI"]
TLS = zklb.Tls(f"{PKI}/ca.crt", cert=f"{PKI}/client.crt", key=f"{PKI}/client.key")


class Sessions(Case):
    def setUp(self) -> None:
        super().setUp()
        self.client = self.enterContext(zklb.Client(ZK, SERVICE, tls=TLS))

    async def test_threads_and_tasks_get_their_own_replies(self) -> None:
        payloads = [b"\xff%d" % number * number for number in range(1500)]
        async with await self.client.connect_async(credentials="good") as session:
            self.assertEqual(await asyncio.gather(*map(session.call_async, payloads)), payloads)
            with ThreadPoolExecutor(8) as pool:
                self.assertEqual(list(pool.map(session.call, payloads[:200])), payloads[:200])
            self.assertEqual(session.call("é"), "é".encode())
            self.assertEqual(session.call("trace", metadata={"traceparent": "00-ab"}), b"00-ab")

    def test_an_error_says_whether_the_request_may_have_run(self) -> None:
        session = self.client.connect(credentials="good")
        for payload, kind, may_have_run in [
            (b"fail", zklb.HandlerError, True),
            (bytes(9 << 20), zklb.CallError, False),
            (b"hang", zklb.CallTimeout, True),
        ]:
            with self.assertRaises(kind) as raised:
                session.call(payload, timeout=2 if payload == b"hang" else None)
            self.assertEqual(pickle.loads(pickle.dumps(raised.exception)).may_have_run, may_have_run)
        session.close()
        self.assertRaisesRegex(zklb.CallError, "did not run", session.call, "late")
        self.client.close()
        self.assertRaisesRegex(zklb.ConnectError, "closed", self.client.connect)

    def test_a_login_can_be_denied(self) -> None:
        self.assertRaisesRegex(zklb.Denied, "a bad token", self.client.connect, credentials="bad")

    async def test_a_streamed_reply_is_whole_or_fails(self) -> None:
        with self.client.connect(credentials="good") as session:
            self.assertEqual(list(session.stream("count")), [b"0", b"1", b"2"])
            broken = session.stream("break")
            self.assertEqual(await anext(broken), b"0")
            for _ in range(2):
                with self.assertRaisesRegex(zklb.HandlerError, "the disk is gone"):
                    await anext(broken)
            endless = session.stream("endless")
            next(endless)
        self.assertRaisesRegex(zklb.Error, "closed before its end", next, endless)

    def test_the_sessions_of_a_key_meet_and_get_its_pushes(self) -> None:
        sessions = [self.client.connect(key="lobby", credentials="good", events=True) for _ in range(6)]
        self.assertEqual(len({session.server for session in sessions}), 1)
        sessions[0].call("say")
        for session in sessions:
            events = [session.events.next(DEADLINE)[:2] for _ in range(2)]
            self.assertEqual(events, [("catch-up", b""), ("push", b"said")])
            session.close()
            self.assertEqual(list(session.events), [])

    async def test_a_session_fails_over_and_resends_only_what_is_idempotent(self) -> None:
        ports = [str(free_port()) for _ in range(2)]
        servers = {it: self.command("work-server", "--service", self.name, "--port", it, "--log=error") for it in ports}
        client = self.enterContext(zklb.Client(ZK, self.name, connect_timeout=DEADLINE))
        session = await client.connect_async(events=True)
        first = session.server
        assert first is not None
        victim = servers[first.rpartition(":")[2]]
        victim.send_signal(signal.SIGSTOP)
        await asyncio.to_thread(os.waitpid, victim.pid, os.WUNTRACED)
        once = asyncio.create_task(session.call_async("once"))
        again = asyncio.create_task(session.call_async("again", idempotent=True))
        # The missed heartbeats come after the requests have been written.
        lost = await anext(session.events)
        victim.kill()
        self.assertEqual((lost.kind, lost.server), ("lost", first))
        self.assertEqual(await again, b"again")
        with self.assertRaises(zklb.CallError) as raised:
            await once
        self.assertTrue(raised.exception.may_have_run)
        resumed = await anext(session.events)
        self.assertEqual((resumed.kind, resumed.server), ("resumed", session.server))
        self.assertNotEqual(session.server, first)


unittest.main()
