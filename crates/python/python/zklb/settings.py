"""How to reach ZooKeeper and the servers."""

from dataclasses import KW_ONLY, dataclass, field
from os import PathLike
from typing import Literal, TypeAlias

Data: TypeAlias = bytes | bytearray | str
"""Text is sent as UTF-8."""

Path: TypeAlias = str | PathLike[str]
Policy: TypeAlias = Literal["least-connections", "round-robin", "random", "response-time", "hash"]


@dataclass(frozen=True)
class Tls:
    """PEM files: the CAs to trust, and a certificate to show. Its key may be in the certificate's file."""

    ca: Path
    _: KW_ONLY
    cert: Path | None = None
    key: Path | None = None
    server_name: str | None = None
    """The name that every server's certificate must have. The default is the host that each advertises."""


@dataclass(frozen=True)
class Ensemble:
    """ZooKeeper's nodes, such as "zk1,zk2:2181/chroot", and how to sign in. The string alone will do for one."""

    hosts: str
    _: KW_ONLY
    session_timeout: float = 6
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    sasl: bool = False
    """Sign in by DIGEST-MD5, which does not send the password."""
    allow_cleartext_password: bool = False
    acl: str | None = None
    """What others may do with our znodes, such as "sasl:ops:cdrwa"."""
    tls: Tls | None = None
    registry_path: str = "/services"

    def __post_init__(self) -> None:
        check_tls(self.tls)


def check_tls(tls: object) -> None:
    if tls is not None and not isinstance(tls, Tls):
        raise TypeError(f'tls is a Tls, such as zklb.Tls("ca.crt"), not {type(tls).__name__}')


def as_ensemble(zk: str | Ensemble) -> Ensemble:
    if isinstance(zk, Ensemble):
        return zk
    if not isinstance(zk, str):
        raise TypeError(f'zk is a string such as "zk1,zk2", or an Ensemble, not {type(zk).__name__}')
    return Ensemble(zk)


def placement(
    zk: str | Ensemble,
    service: str,
    policy: Policy | None,
    zone: str | None,
    connect_timeout: float | None,
    cache_file: Path | None,
) -> dict[str, object]:
    """The settings that a client and a connector share, as the native module takes them."""
    return {
        "ensemble": as_ensemble(zk),
        "service": service,
        "policy": policy,
        "zone": zone,
        "connect_timeout": connect_timeout,
        "cache_file": cache_file,
    }
