"""Releasing all locks and registrations when the process ends."""

import atexit
import threading
from multiprocessing import util

from zklb import _native


def install_hooks() -> None:
    atexit.register(_native.close_all)
    # A worker of multiprocessing skips `atexit`, and drops the finalizers that it has inherited.
    _add_finalizer()
    util.register_after_fork(_native, _add_finalizer)


def _add_finalizer(_: object = None) -> None:
    util.Finalize(None, _close_unless_in_use, exitpriority=-100)


def _close_unless_in_use() -> None:
    """A worker's finalizers run before it waits for its threads, which may be working under a lock."""
    if all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate()):
        _native.close_all()
