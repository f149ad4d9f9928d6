"""Locks, semaphores and elections."""

import asyncio
import ctypes
import gc
import queue
import signal
import tempfile
import time
import unittest
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import zklb
from kazoo.client import KazooClient
from support import DEADLINE, ZK, Case, eventually, line_of


class Locks(Case):
    def setUp(self) -> None:
        super().setUp()
        self.path = f"/locks/{self.name}"
        self.locks = self.enterContext(zklb.Locks(ZK))
        self.kazoo = KazooClient(ZK)
        self.kazoo.start(DEADLINE)
        self.addCleanup(self.kazoo.close)
        self.addCleanup(self.kazoo.stop)

    def queue(self) -> list[str]:
        self.kazoo.sync("/")
        self.kazoo.ensure_path(self.path)
        return list(self.kazoo.get_children(self.path))

    def holder(self, then: str) -> str:
        """The code of a process that takes the lock. Its session would outlast any test."""
        locks = f"zklb.Locks(zklb.Ensemble({ZK!r}, session_timeout=600))"
        return f"import os, sys, time, zklb\nmutex = {locks}.mutex({self.path!r})\n{then}"

    async def test_threads_tasks_kazoo_and_rust_lose_no_increment(self) -> None:
        counter = Path(self.enterContext(tempfile.TemporaryDirectory()), "counter")
        await asyncio.to_thread(counter.write_text, "0")
        mutex = self.enterContext(zklb.Locks(ZK, naming="kazoo")).mutex(self.path)
        tokens = []

        def increment() -> None:
            count = int(counter.read_text())
            time.sleep(0.01)
            counter.write_text(str(count + 1))

        def in_thread() -> None:
            with mutex as held:
                tokens.append(held.token)
                increment()

        async def in_task() -> None:
            async with mutex as held:
                tokens.append(held.token)
                await asyncio.to_thread(increment)

        def by_kazoo() -> None:
            with self.kazoo.Lock(self.path):
                increment()

        def by_rust() -> None:
            script = f"n=$(cat {counter}); sleep 0.01; printf $((n + 1)) >{counter}"
            assert self.command("zklb", "lock", "--naming=kazoo", self.path, "--", "sh", "-c", script).wait() == 0

        with ThreadPoolExecutor(15) as pool:
            threads = [asyncio.wrap_future(pool.submit(it)) for it in [in_thread, by_kazoo, by_rust] * 5]
            await asyncio.gather(*threads, *(in_task() for _ in range(5)))
        self.assertEqual(await asyncio.to_thread(counter.read_text), "20")
        self.assertEqual(tokens, sorted(set(tokens)))

    def test_a_lock_is_kept_though_nothing_refers_to_it(self) -> None:
        zklb.Locks(ZK).mutex(self.path).acquire()
        gc.collect()
        with self.assertRaises(zklb.LockTimeout):
            self.locks.mutex(self.path, timeout=0.3).acquire()

    def test_readers_and_permits_are_shared_up_to_their_limits(self) -> None:
        with self.locks.read_lock(self.path), self.locks.read_lock(self.path, timeout=0):
            self.assertRaises(TimeoutError, self.locks.write_lock(self.path, timeout=0).acquire)
        permit = self.locks.semaphore(self.path + "-permits", 2, timeout=0)
        with permit as outer:
            with permit as inner:
                self.assertRaises(zklb.LockTimeout, permit.acquire)
            self.assertEqual((outer.is_held, inner.is_held), (True, False))

    def test_a_lost_lock_fences_its_writes_and_fails_its_block(self) -> None:
        data = self.path + "-data"
        with self.assertRaisesRegex(zklb.LockLost, "end of its block"), self.locks.mutex(self.path) as held:
            held.write(data, "first")
            self.assertFalse(held.wait_lost(0.05))
            self.kazoo.delete(f"{self.path}/{self.queue()[0]}")
            self.assertTrue(held.wait_lost(DEADLINE))
            with self.assertRaises(zklb.LockLost) as refused:
                held.write(data, "second")
            self.assertFalse(refused.exception.may_have_run)
        self.assertEqual(self.kazoo.get(data)[0], b"first")

    def test_code_that_keeps_the_gil_for_longer_than_the_session_keeps_its_lock(self) -> None:
        locks = self.enterContext(zklb.Locks(zklb.Ensemble(ZK, session_timeout=4)))
        with locks.mutex(self.path) as held:
            ctypes.PyDLL(None).sleep(5)
            self.assertTrue(held.is_held)

    async def test_a_task_that_is_cancelled_at_any_moment_leaves_nothing(self) -> None:
        async def hold() -> None:
            async with self.locks.mutex(self.path) as held:
                await held.wait_lost_async()

        for step in range(30):
            tasks = [asyncio.create_task(hold()) for _ in range(3)]
            await asyncio.sleep(step / 1000)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self.assertTrue(all(task.cancelled() for task in tasks))
        eventually("an empty queue", lambda: not self.queue())

    def test_ctrl_c_ends_a_wait_and_leaves_the_queue(self) -> None:
        with self.locks.mutex(self.path):
            waiter = self.python(
                self.holder("try: mutex.acquire()\nexcept KeyboardInterrupt: print('interrupted'); input()")
            )
            eventually("the waiter", lambda: len(self.queue()) == 2)
            waiter.send_signal(signal.SIGINT)
            self.assertEqual(line_of(waiter), "interrupted")
            eventually("the waiter to leave", lambda: len(self.queue()) == 1)

    def test_ctrl_c_at_any_moment_of_a_block_leaves_nothing(self) -> None:
        code = """
import random, signal
random.seed(1)
signal.signal(signal.SIGALRM, signal.default_int_handler)
tracebacks = []
for _ in range(400):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.005))
        while True:
            with mutex: pass
    except KeyboardInterrupt as interrupt: tracebacks.append(interrupt)
print("done")
input()
"""
        self.assertEqual(line_of(self.python(self.holder(code))), "done")
        eventually("an empty queue", lambda: not self.queue())

    def test_a_block_that_ends_in_another_thread_releases_no_grant_but_its_own(self) -> None:
        permit = self.locks.semaphore(self.path, 3)

        def generator() -> Generator[zklb.Held, None, None]:
            with permit as held:
                yield held

        steps, stack = generator(), ExitStack()
        with ThreadPoolExecutor(1) as pool, permit as mine:
            of_generator, of_stack = next(steps), stack.enter_context(permit)
            pool.submit(steps.close).result()
            self.assertFalse(of_generator.is_held)
            pool.submit(stack.close).result()
            self.assertTrue(mine.is_held)
        self.assertFalse(mine.is_held or of_stack.is_held)
        with permit.acquire() as held:
            self.assertTrue(held.is_held)
        self.assertFalse(held.is_held)

    def test_a_warning_that_cannot_be_written_harms_nothing(self) -> None:
        # ZooKeeper shortens the holder's session, which is warned of.
        code = "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 2)\n"
        holder = self.python("import os; " + code + self.holder("print(mutex.acquire().is_held)"))
        self.assertEqual(holder.communicate(timeout=DEADLINE)[0], "True\n")

    def test_a_worker_of_multiprocessing_releases_what_it_holds(self) -> None:
        code = f"""
import multiprocessing, zklb
def work(): print(zklb.Locks({ZK!r}).mutex({self.path!r}).acquire().is_held)
multiprocessing.get_context("fork").Process(target=work).start()
"""
        self.assertEqual(self.python(code).communicate(timeout=DEADLINE)[0], "True\n")
        self.assertEqual(self.queue(), [])

    def test_an_exit_releases_what_is_held_also_with_a_thread_that_waits(self) -> None:
        waiter = "import threading; threading.Thread(target=mutex.acquire, daemon=True).start(); time.sleep(0.1)"
        holder = self.python(self.holder(f"print(mutex.acquire().is_held)\n{waiter}"))
        self.assertEqual((line_of(holder), holder.wait(DEADLINE)), ("True", 0))
        self.assertEqual(self.queue(), [])

    def test_a_forked_child_gets_errors_and_leaves_its_parent_alone(self) -> None:
        code = """
held = mutex.acquire()
if os.fork() == 0:
    for use in [mutex.acquire, held.release, lambda: held.is_held, lambda: zklb.Locks("localhost")]:
        try: use()
        except zklb.ForkError: print("refused")
    del held, mutex
    sys.exit()
print(os.wait()[1], held.is_held)
input()
"""
        parent = self.python(self.holder(code))
        self.assertEqual([line_of(parent) for _ in range(5)], ["refused"] * 4 + ["0 True"])
        self.assertEqual(len(self.queue()), 1)

    async def test_an_election_shows_each_leader_in_turn(self) -> None:
        election = self.locks.election(self.path)
        leaders = election.leaders()
        self.assertIsNone(await anext(leaders))
        async with election.campaign("first") as first:
            self.assertEqual(await anext(leaders), (b"first", first.token))
            self.assertRaises(queue.Empty, leaders.next, 0.05)
            campaign = asyncio.create_task(election.campaign("second").acquire_async())
            await asyncio.to_thread(eventually, "the rival", lambda: len(election.candidates()) == 2)
        second = await campaign
        self.assertEqual(await anext(leaders), (b"second", second.token))
        self.assertGreater(second.token, first.token)
        await self.locks.close_async()
        self.assertFalse(second.is_held)

    def test_a_mistake_is_named(self) -> None:
        for message, mistake in {
            "port": lambda: zklb.Locks("localhost:none"),
            "in the clear": lambda: zklb.Locks(zklb.Ensemble("zk.invalid", user="a", password="b")),
            "both a user and a password": lambda: zklb.Locks(zklb.Ensemble(ZK, user="a")),
            "missing.crt": lambda: zklb.Locks(zklb.Ensemble(ZK, tls=zklb.Tls("missing.crt"))),
            "not -1": lambda: self.locks.mutex(self.path, timeout=-1).acquire(),
            "permit": lambda: self.locks.semaphore(self.path, 0),
        }.items():
            self.assertRaisesRegex(ValueError, message, mistake)
        self.assertNotIn("secret", repr(zklb.Ensemble(ZK, user="a", password="secret")))


unittest.main()
