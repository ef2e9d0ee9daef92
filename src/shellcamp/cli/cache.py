"""`shellcamp cache ...`"""

from datetime import datetime
from typing import Annotated

import typer

from shellcamp.cli.options import Json, command_group
from shellcamp.cli.printing import gigabytes, print_json, print_table, say

app = command_group("List and prune the cache of images.")


@app.command("list")
def list_images(json: Json = False) -> None:
    """List the cached images, the longest unused first."""
    from shellcamp.core.files import cache_folder
    from shellcamp.sandbox.backend import open_cache
    from shellcamp.sandbox.images.cache import own_bytes, total_bytes

    entries = open_cache().entries()
    images = [entry.image for entry in entries]
    rows = [
        {
            "name": entry.name,
            "backend": entry.backend,
            "bytes": total_bytes([entry.image]),
            "own_bytes": own,
            "used": f"{datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}",
        }
        for entry, own in zip(entries, own_bytes(images), strict=True)
    ]
    if json:
        print_json({"path": cache_folder(), "bytes": total_bytes(images), "images": rows})
        return
    cells = [
        [gigabytes(value) if isinstance(value, int) else value for value in row.values()] for row in rows
    ]
    print_table(("image", "back end", "size", "unshared", "last used"), cells)
    say(f"{len(rows)} images take {gigabytes(total_bytes(images))}")


@app.command()
def prune(
    keep_gb: Annotated[
        float, typer.Option(metavar="X", min=0, help="Stop once the rest take this much.")
    ] = 0,
    json: Json = False,
) -> None:
    """Remove cached images, the longest unused first. Those in use stay."""
    from shellcamp.sandbox.backend import open_cache
    from shellcamp.sandbox.images.cache import total_bytes

    cache = open_cache()
    removed = cache.prune(keep_gb)
    size = total_bytes([entry.image for entry in cache.entries()])
    if json:
        print_json({"removed": [entry.name for entry in removed], "bytes": size})
    else:
        say(f"Removed {len(removed)} images; the rest take {gigabytes(size)}")
