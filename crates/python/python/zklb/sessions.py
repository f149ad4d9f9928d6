"""Sessions of zklb's own protocol, as a client."""

from __future__ import annotations

from typing import Literal, NamedTuple
from weakref import WeakSet

from zklb import _native
from zklb._waiting import Closeable, Feed, finish
from zklb.settings import Data, Ensemble, Path, Policy, Tls, check_tls, placement


class Event(NamedTuple):
    """Something that has happened to a session. More kinds may be added.

    - "push": the server has sent `payload` unasked.
    - "catch-up": the session may have missed pushes of its key, so ask for the present state.
    - "moved": it is now on `server`, with nothing lost.
    - "lost": it has lost `server` for `cause`, and is looking for another.
    - "resumed": it is on `server` after a loss.
    """

    kind: Literal["push", "catch-up", "moved", "lost", "resumed"]
    payload: bytes
    server: str | None
    cause: str | None


class Session(Closeable):
    """Moves when its server asks it to, and finds a new server when it loses one. Threads and tasks may share it.

    To close it is to cancel its streamed replies, and to wait for its calls.
    """

    def __init__(self, native: _native.Session, events: _native.Feed | None) -> None:
        self._native = native
        self._events = None if events is None else Feed(events, Event._make)
        self._streams: WeakSet[Feed[bytes]] = WeakSet()

    @property
    def id(self) -> str:
        return self._native.id()

    @property
    def server(self) -> str | None:
        """As "host:port", or `None` while it is failing over or has ended."""
        return self._native.server()

    @property
    def events(self) -> Feed[Event]:
        """Its pushes, moves and failovers, until it is closed. With 4 MiB of them unread, replies wait too."""
        if self._events is None:
            raise ValueError("the session discards its events; open it with events=True")
        return self._events

    def call(
        self,
        payload: Data,
        *,
        idempotent: bool = False,
        timeout: float | None = None,
        metadata: dict[str, str] | None = None,
    ) -> bytes:
        """Returns the reply, or raises `CallError`. Only an `idempotent` request can run twice."""
        return self._native.call(payload, idempotent, timeout, metadata).wait()

    async def call_async(
        self,
        payload: Data,
        *,
        idempotent: bool = False,
        timeout: float | None = None,  # noqa: ASYNC109, since the server is told of it
        metadata: dict[str, str] | None = None,
    ) -> bytes:
        return await finish(self._native.call(payload, idempotent, timeout, metadata))

    def stream(
        self,
        payload: Data,
        *,
        idempotent: bool = False,
        timeout: float | None = None,
        metadata: dict[str, str] | None = None,
    ) -> Feed[bytes]:
        """The parts of a streamed reply, which ends without an exception only if it is whole.

        The request is sent when the first part is asked for, and the timeout applies until the reply begins.
        """
        parts = Feed(self._native.stream(payload, idempotent, timeout, metadata), bytes)
        self._streams.add(parts)
        return parts

    def renew_credentials(self, credentials: Data) -> None:
        """Sets what the session presents to its next server."""
        self._native.renew_credentials(credentials)

    def _close(self) -> _native.Operation[object]:
        for parts in list(self._streams):
            parts.close()
        return self._native.close()


class Client(Closeable):
    """Opens sessions on the least loaded server of a service. A process needs one for each service.

    `timeout` is that of every request, and by default there is none. `connect_timeout` is 10 s.
    """

    def __init__(
        self,
        zk: str | Ensemble,
        service: str,
        *,
        timeout: float | None = None,
        tls: Tls | None = None,
        policy: Policy | None = None,
        zone: str | None = None,
        connect_timeout: float | None = None,
        cache_file: Path | None = None,
    ) -> None:
        check_tls(tls)
        self._native = _native.Client(placement(zk, service, policy, zone, connect_timeout, cache_file), timeout, tls)

    def connect(
        self,
        *,
        key: Data | None = None,
        credentials: Data | None = None,
        allow_cleartext: bool = False,
        events: bool = False,
    ) -> Session:
        """Opens a session, or raises `ConnectError`.

        With a `key` it goes to that key's owner. `credentials` go to another machine only under TLS, or with
        `allow_cleartext`. Without `events`, pushes are discarded.
        """
        return Session(*self._native.connect(key, credentials, allow_cleartext, events).wait())

    async def connect_async(
        self,
        *,
        key: Data | None = None,
        credentials: Data | None = None,
        allow_cleartext: bool = False,
        events: bool = False,
    ) -> Session:
        return Session(*await finish(self._native.connect(key, credentials, allow_cleartext, events)))

    def _close(self) -> _native.Operation[object]:
        return self._native.close()
