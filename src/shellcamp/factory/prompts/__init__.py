"""What the factory asks of a model, a Markdown file for each question."""

from importlib.resources import files
from string import Template


def prompt(name: str, **values: object) -> str:
    """`NAME.md`, with each `$key` filled in."""
    text = files(__name__).joinpath(f"{name}.md").read_text(encoding="utf-8")
    return Template(text).substitute(values).strip()
