"""What can go wrong, sorted by who has to act.

The command line prints a `ShellcampError` without a traceback, and exits with 2 for an `InputError` and with
1 for the others. Within a rollout, the class of an error says whose fault it is that there is no verdict.
"""

import difflib
from collections.abc import Iterable
from typing import Any


class ShellcampError(Exception):
    """The work could not be done. The message is meant for the user."""

    def add_to_message(self, text: str) -> None:
        """Append text to the message in place, since a subclass may take other arguments than a message."""
        self.args = (f"{self}{text}",)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the constructor, to which the default would pass nothing but the message."""
        return _without_constructor, (type(self), self.args), vars(self)


def _without_constructor(kind: type[ShellcampError], args: tuple[Any, ...]) -> ShellcampError:
    """Rebuild an error that was pickled."""
    return kind.__new__(kind, *args)


class InputError(ShellcampError):
    """The user's input is wrong. The message names the file, the value and the fix."""


class NotEnoughMemory(InputError):
    """The settings need more memory than this machine has free."""


class BuildError(InputError):
    """An image could be neither pulled nor built."""


class SandboxError(ShellcampError):
    """The host failed to start or keep a sandbox. This is never the agent's doing."""


class SetupError(ShellcampError):
    """A task's health check or setup script failed."""


class ModelError(ShellcampError):
    """The model gave no reply."""


class ServiceError(ShellcampError):
    """A service that the agent's functions rely on, such as web search, is down."""


class ProgramError(ShellcampError):
    """An outside agent's program failed before the model's first reply, so the model is not to blame."""


class VerifierError(ShellcampError):
    """The verifier gave no verdict, and the agent is not to blame."""


class NoSignal(ShellcampError):
    """Training found nothing to learn from, as when all rollouts of each task earned the same reward."""


class Diverged(ShellcampError):
    """Training became unstable. The cause lies in its settings, and is no fault of the host."""


class LimitReached(Exception):
    """The agent has used up a budget. This is no error: the agent is stopped, then graded."""

    def __init__(self, stop: str) -> None:
        super().__init__(stop)
        self.stop = stop
        """The rollout's stop reason, such as "max_turns", "max_tokens" or "context"."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """Write the end of a message about a misspelt name: the closest valid name, or else all of them."""
    names = sorted(valid)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
