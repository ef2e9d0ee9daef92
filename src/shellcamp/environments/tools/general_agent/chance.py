"""Another time and other random numbers for the task's code, to see whether it depends on them."""

import ctypes
import datetime
import gc
import random
import time
import uuid
from typing import Any

_real_time, _real_uuid4 = time.time, uuid.uuid4


def set_clock(now: float | None) -> None:
    """It runs on from there. None is the true time."""
    if now is None and time.time is _real_time:
        return
    offset = 0 if now is None else now - _real_time()
    time.time = lambda: _real_time() + offset
    time.time_ns = lambda: int(time.time() * 1e9)
    _replace(datetime.date, today=lambda cls: cls.fromtimestamp(time.time()))
    _replace(
        datetime.datetime,
        now=lambda cls, tz=None: cls.fromtimestamp(time.time(), tz),
        utcnow=lambda cls: cls.now(datetime.UTC).replace(tzinfo=None),
    )


def _replace(kind: type, **methods: Any) -> None:
    """In the built-in class itself: pydantic and `isinstance` would tell a subclass from it."""
    gc.get_referents(kind.__dict__)[0].update({name: classmethod(each) for name, each in methods.items()})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def set_seed(seed: int | None) -> None:
    random.seed(seed)
    own = random.Random(seed)  # A task that seeds `random` does not thereby fix its UUIDs.
    uuid.uuid4 = _real_uuid4 if seed is None else lambda: uuid.UUID(bytes=own.randbytes(16), version=4)
