"""The commands that look after this machine: `doctor`, `cache list` and `cache prune`."""

from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from shellcamp.cli.options import Json
from shellcamp.cli.printing import format_gigabytes, print_result, print_table, say

if TYPE_CHECKING:
    from shellcamp.runs.doctor import HostReport
    from shellcamp.sandbox.cache_command import CacheListing, Pruning


def doctor(
    *,
    vllm: Annotated[
        str,
        Option(
            metavar="PROGRAM", help="vLLM's program, if it is not `vllm` on the PATH.", show_default=False
        ),
    ] = "vllm",
    as_json: Json = False,
) -> None:
    """Say what this host can do, and how to get the rest."""
    from shellcamp.runs import doctor as command

    result = command.doctor(vllm)
    print_result(result, _print_checks, as_json)
    if not result.ok:
        raise Exit(1)


def _print_checks(result: "HostReport") -> None:
    rows = [(check.name, "ok" if check.ok else "no", check.detail) for check in result.checks]
    print_table(("check", "", ""), rows)


def list_images(*, as_json: Json = False) -> None:
    """List the cached images, the longest unused first."""
    from shellcamp.sandbox.cache_command import list_cache

    print_result(list_cache(), _print_images, as_json)


def _print_images(listing: "CacheListing") -> None:
    rows = [
        (
            image.name,
            image.backend,
            format_gigabytes(image.bytes),
            format_gigabytes(image.own_bytes),
            image.used,
        )
        for image in listing.images
    ]
    print_table(("image", "back end", "size", "unshared", "last used"), rows)
    say(f"{len(rows)} images take {format_gigabytes(listing.bytes)}")


def prune(
    *,
    keep_gb: Annotated[float, Option(metavar="X", min=0, help="Stop once the rest take this much.")] = 0,
    as_json: Json = False,
) -> None:
    """Remove cached images, the longest unused first. Those in use stay."""
    from shellcamp.sandbox.cache_command import prune_cache

    print_result(prune_cache(keep_gb), _print_pruning, as_json)


def _print_pruning(result: "Pruning") -> None:
    say(f"Removed {len(result.removed)} images; the rest take {format_gigabytes(result.bytes)}")
