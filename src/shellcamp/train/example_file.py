"""A stage's examples, kept on disk, since thousands of long ones would take many GB as Python objects."""

import hashlib
import tempfile
from array import array
from pathlib import Path

from shellcamp.core.records import Example


class ExampleFile:
    """Four bytes for each token, in a file without a name, which goes when its process ends."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._ends, self._hash = [0], hashlib.sha256()
        self.tokens = self.trained_tokens = 0

    def add(self, example: Example) -> None:
        """Only whether a token has weight is kept, as the sign of its id."""
        pairs = zip(example.ids, example.weights, strict=True)
        data = array("i", [~token if weight else token for token, weight in pairs]).tobytes()
        self._file.seek(self._ends[-1])
        self._file.write(data)
        self._ends.append(self._ends[-1] + len(data))
        self._hash.update(hashlib.sha256(data).digest())
        self.tokens += len(example.ids)
        self.trained_tokens += len(example.ids) - example.weights.count(0)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Example:
        self._file.seek(self._ends[index])
        signed = array("i", self._file.read(self._ends[index + 1] - self._ends[index]))
        ids = tuple(~token if token < 0 else token for token in signed)
        return Example(ids, tuple(1.0 if token < 0 else 0.0 for token in signed), (0.0,) * len(ids))

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def close(self) -> None:
        self._file.close()
