"""A fixture for tests that run whole campaigns."""

import pytest


@pytest.fixture
def inline_jobs(monkeypatch):
    """Run a campaign's jobs in this process, which has torch loaded already."""
    from shellcamp.campaign import jobs, worker  # Not at the top, since every test run loads this module.

    class Inline:
        def __init__(self, argv, log, env):
            self.status = 0
            monkeypatch.setenv(worker.VARIABLE, env[worker.VARIABLE])
            try:
                worker.main()
            except SystemExit:
                self.status = 1

        def close(self):
            pass

    monkeypatch.setattr(jobs, "Child", Inline)
