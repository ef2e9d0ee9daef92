"""Give the task's code another time and other random numbers, so an audit can see if it depends on them."""

import ctypes
import datetime
import gc
import random
import time
import uuid
from typing import Any

_real_time, _real_uuid4 = time.time, uuid.uuid4


def set_clock(now: float | None) -> None:
    """Set the clock to the Unix time `now`, from which it runs on. None restores the true time."""
    if now is None and time.time is _real_time:
        return
    offset = 0 if now is None else now - _real_time()
    time.time = lambda: _real_time() + offset
    time.time_ns = lambda: int(time.time() * 1e9)
    _replace_class_methods(datetime.date, today=lambda cls: cls.fromtimestamp(time.time()))
    _replace_class_methods(
        datetime.datetime,
        now=lambda cls, tz=None: cls.fromtimestamp(time.time(), tz),
        utcnow=lambda cls: cls.now(datetime.UTC).replace(tzinfo=None),
    )


def _replace_class_methods(builtin: type, **methods: Any) -> None:
    """Replace methods in a built-in class itself. pydantic and `isinstance` would notice a subclass."""
    namespace = gc.get_referents(builtin.__dict__)[0]  # This is the real dict behind the read-only view.
    namespace.update({name: classmethod(method) for name, method in methods.items()})
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(builtin))


def set_seed(seed: int | None) -> None:
    """Seed `random` and `uuid.uuid4`. None makes them unpredictable again."""
    random.seed(seed)
    if seed is None:
        uuid.uuid4 = _real_uuid4
        return
    generator = random.Random(seed)  # A task that seeds `random` does not thereby fix its UUIDs.
    uuid.uuid4 = lambda: uuid.UUID(bytes=generator.randbytes(16), version=4)
