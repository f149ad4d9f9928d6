"""What the tests of the module share. tests/suite/python.rs runs them."""

import os
import socket
import subprocess
import sys
import time
import unittest
from collections.abc import Callable
from pathlib import Path

ZK = os.environ["ZKLB_ZK"]
SERVICE = os.environ["ZKLB_SERVICE"]
# This only catches hangs.
DEADLINE = 30


def eventually(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def line_of(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    return process.stdout.readline().strip()


class Case(unittest.IsolatedAsyncioTestCase):
    def setUp(self) -> None:
        self.name = f"{SERVICE}-{self.id().rpartition('.')[2][5:60]}"

    def spawn(self, *command: str | Path) -> subprocess.Popen[str]:
        """Starts a process, which is killed at the end of the test."""
        process = self.enterContext(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        self.addCleanup(process.kill)
        return process

    def command(self, name: str, *arguments: str) -> subprocess.Popen[str]:
        return self.spawn(Path(os.environ["BINARIES"], name), *arguments)

    def python(self, code: str) -> subprocess.Popen[str]:
        return self.spawn(sys.executable, "-Buc", code)
