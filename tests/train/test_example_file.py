"""Training examples wait on disk."""

import tracemalloc
from contextlib import closing

from shellcamp.core.records import Example
from shellcamp.train.examples import ExamplesOnDisk


def test_examples_stay_on_disk(tmp_path):
    long = Example(tuple(range(4000)), (0.0, 1.0) * 2000, (0.0,) * 4000)
    with closing(ExamplesOnDisk(tmp_path)) as examples:
        tracemalloc.start()
        for _ in range(60):
            examples.add(long)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        examples.add(short := Example((5, 0), (0.0, 1.0), (0.0, 0.0)))
        assert held < examples.tokens / 4
        assert (examples[59], examples[60], examples.trained_tokens) == (long, short, 120_001)
    assert not list(tmp_path.iterdir())
