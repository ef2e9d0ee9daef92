"""An error on its way from a node to the driver. Its type decides who is to blame, so it is kept."""

import pickle
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Failure:
    name: str
    text: str
    pickled: bytes

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = b""
        with suppress(Exception):
            pickled = pickle.dumps(error)
        return cls(type(error).__name__, str(error), pickled)

    def error(self) -> Exception:
        with suppress(Exception):  # The user's own may not survive pickling.
            if isinstance(error := pickle.loads(self.pickled), Exception):
                return error
        stand_in: Exception = type(self.name, (Exception,), {})(self.text)
        return stand_in
