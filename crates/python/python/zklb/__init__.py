"""Locks, sessions and least-connections balancing on ZooKeeper, for blocking code and for asyncio.

The methods for asyncio have names that end in `_async`. Times are in seconds.
"""

from zklb import _exit
from zklb._waiting import Feed
from zklb.errors import (
    CallError,
    CallTimeout,
    ConnectError,
    Denied,
    Error,
    ForkError,
    HandlerError,
    LockError,
    LockLost,
    LockTimeout,
)
from zklb.locks import Candidate, Election, Held, Lock, Locks
from zklb.registration import Registration, register
from zklb.sessions import Client, Event, Session
from zklb.settings import Ensemble, Tls
from zklb.sockets import Connector

__all__ = [
    "CallError",
    "CallTimeout",
    "Candidate",
    "Client",
    "ConnectError",
    "Connector",
    "Denied",
    "Election",
    "Ensemble",
    "Error",
    "Event",
    "Feed",
    "ForkError",
    "HandlerError",
    "Held",
    "Lock",
    "LockError",
    "LockLost",
    "LockTimeout",
    "Locks",
    "Registration",
    "Session",
    "Tls",
    "register",
]

_exit.install_hooks()
