"""Read the rows of a file of questions."""

from shellcamp.core.errors import InputError


class NotQuestions(InputError):
    """The file is about something else."""
