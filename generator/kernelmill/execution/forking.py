"""Delays `os.fork` while another thread imports, plans or compiles.

The child has only the forking thread, so it would wait forever for any import lock, cache lock or
property lock that another thread held.
"""

# These register fork handlers that lock state which a guarded section needs. Handlers run in
# reverse order of registration, so importing them first makes them run after ours.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import filelock  # noqa: F401

_entry_lock = threading.RLock()  # held across a fork, so that no section starts
_sections: dict[int, threading.Event] = {}  # by thread identifier; set when the section ends


@contextmanager
def defer_forks() -> Iterator[None]:
    """A fork by another thread waits for this section. Sections may nest and run concurrently."""
    thread_id = threading.get_ident()
    if thread_id in _sections:
        yield
        return
    finished = threading.Event()
    try:
        with _entry_lock:
            _sections[thread_id] = finished
        yield
    finally:
        _sections.pop(thread_id, None)
        finished.set()


def _wait_for_sections() -> None:
    _entry_lock.acquire()
    for thread_id, finished in _sections.copy().items():
        if thread_id != threading.get_ident():
            finished.wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_wait_for_sections,
        after_in_parent=_entry_lock.release,
        after_in_child=_entry_lock.release,
    )
