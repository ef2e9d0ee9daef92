"""The texts that the factory sends to a model or puts into a task, each in a Markdown file of this folder."""

from importlib.resources import files
from string import Template


def prompt(name: str, **values: object) -> str:
    """Return the text of the file `NAME.md`, with each `$key` in it replaced by the value given for it."""
    text = files(__name__).joinpath(f"{name}.md").read_text(encoding="utf-8")
    return Template(text).substitute(values).strip()
