"""Options that several commands take."""

from typing import Annotated, Any

import typer

from shellcamp.core.errors import InputError
from shellcamp.pipeline.recipe import parse_override

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key. Repeatable.")
]
Images = Annotated[
    list[str] | None,
    typer.Option(
        "--image",
        metavar="NAME=REF",
        help="Run image NAME (* for any) on REF: `host`, or a root file system as a folder or tarball.",
    ),
]


def overrides(sets: list[str] | None, images: list[str] | None) -> dict[str, Any]:
    values = dict(map(parse_override, sets or ()))
    for text in images or ():
        name, _, reference = (part.strip() for part in text.partition("="))
        if not name or not reference:
            raise InputError(f"--image {text!r}: write it as NAME=REF, such as ubuntu:24.04=host")
        values[f"sandbox.images.{name}"] = reference
    return values
