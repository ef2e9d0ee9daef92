"""`shellcamp view`."""

import gc
import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from shellcamp.cli import printing
from shellcamp.cli.options import Json


def view(
    runs: Annotated[
        Path,
        typer.Argument(
            metavar="RUNS", help="A run, campaign, evaluation or Harbor job, or any folder above some."
        ),
    ] = Path("runs"),
    port: Annotated[
        int | None,
        typer.Option(
            "--port", metavar="PORT", min=0, max=65535, help="0: any free one. Default: 8765, if it is free."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Browse runs, campaigns and audits on a local web page."""
    gc.set_threshold(200_000)  # Rows form no cycles, and looking for some would take a third of the time.
    from shellcamp.viewer.server import Viewer

    with Viewer(runs, port) as viewer, suppress(KeyboardInterrupt):
        printing.note(f"Showing {runs} at {viewer.url} until Ctrl-C.")
        if as_json:
            print(json.dumps({"url": viewer.url, "path": str(viewer.site.root)}), flush=True)
        viewer.serve_forever()
