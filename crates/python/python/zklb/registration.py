"""Registering a server of this process, with no sidecar."""

from __future__ import annotations

from typing import Literal

from zklb import _native
from zklb._waiting import Closeable
from zklb.settings import Ensemble, as_ensemble

# The garbage collector would otherwise end a registration that the program has not kept.
_open: set[Registration] = set()


class Registration(Closeable):
    """Lasts until it is closed, or the interpreter exits.

    To close it is to drain the server: it gets no new connections, and the call waits until the open ones have gone,
    or for the drain timeout. So close it before the server stops.
    """

    def __init__(self, native: _native.Registration) -> None:
        self._native = native
        _open.add(self)

    def _close(self) -> _native.Operation[object]:
        _open.discard(self)
        return self._native.close()


def register(
    zk: str | Ensemble,
    service: str,
    port: int,
    *,
    host: str = "0.0.0.0",
    protocol: Literal["grpc", "http2", "websocket", "mqtt"] | None = None,
    advertise: str | None = None,
    zone: str | None = None,
    weight: int | None = None,
    max_connections: int | None = None,
    drain_timeout: float | None = None,
) -> Registration:
    """Publishes the server at `host` and `port`, with the connections that the kernel counts. It needs Linux.

    It does not wait for ZooKeeper or for the server, which is listed as down until it answers. With a `protocol`, the
    health check speaks that, and listeners with the same can move the connections.
    """
    settings: dict[str, object] = {
        "ensemble": as_ensemble(zk),
        "service": service,
        "protocol": protocol,
        "advertise": advertise,
        "zone": zone,
        "weight": weight,
        "max_connections": max_connections,
        "drain_timeout": drain_timeout,
    }
    return Registration(_native.register(host, port, settings).wait())
