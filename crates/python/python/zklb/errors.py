"""The exceptions. An argument that makes no sense raises one of Python's own instead, such as `ValueError`."""


class Error(Exception):
    """The base of all of zklb's exceptions."""

    may_have_run: bool
    """Whether the request, or the fenced write, may have taken effect. If not, it is always safe to try again."""

    def __init__(self, message: str, may_have_run: bool = False) -> None:
        super().__init__(message)
        self.may_have_run = may_have_run


class ForkError(Error, RuntimeError):
    """zklb was in use in the process from which this one was forked."""


class LockError(Error):
    """A lock could not be taken or released, as when ZooKeeper is out of reach or refuses."""


class LockTimeout(LockError, TimeoutError):
    """Others held the lock for the whole timeout."""


class LockLost(LockError):
    """The lock was lost, so another process may hold it now."""


class ConnectError(Error, ConnectionError):
    """No server took the session or the socket."""


class CallError(Error):
    """A request has no reply. See `may_have_run`."""


class CallTimeout(CallError, TimeoutError):
    """The request's timeout has passed."""


class HandlerError(CallError):
    """The server's handler has failed, or has found fault with the request. The message is the handler's own."""


class Denied(ConnectError, CallError):
    """A server has rejected the session's login: at its start, or in a move or a failover."""
