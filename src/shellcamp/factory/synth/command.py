"""`tasks synth --kind`: the options of each kind of task that a model can write, and the choice of one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from shellcamp.core.errors import InputError
from shellcamp.core.protocols import Progress, no_progress
from shellcamp.factory.audit.records import AuditSettings
from shellcamp.factory.sets.calibration import parse_band
from shellcamp.factory.synth.axes import choose
from shellcamp.factory.synth.methods import BANDS, Band
from shellcamp.factory.synth.terminal import (
    IMAGE,
    TerminalSynthesis,
    TerminalSynthSettings,
    synthesize_terminal,
)
from shellcamp.factory.synth.tool_family import ToolSynthesis, ToolSynthSettings, synthesize_tools
from shellcamp.models.structured_chat import uses_model
from shellcamp.recipe import Recipe

SOLVER_AGENT = {"agent.kinds.tools.name": "tools"}
"""The override that names the agent which tries tool tasks, so that the keys which it reads are accepted."""


@dataclass(frozen=True)
class TerminalOptions:
    """The options that only `--kind terminal` takes. Each field is named after its option."""

    axis: Sequence[str] | None = None
    base_image: str | None = None
    no_review: bool = False
    repeats: int | None = None


@dataclass(frozen=True)
class ToolOptions:
    """The options that only `--kind tools` takes. Each field is named after its option."""

    tiers: int | None = None
    attempts: int | None = None
    solver: str | None = None
    solver_url: str | None = None
    band: Sequence[str] | None = None


def synthesize_kind(
    kind: str,
    out: Path,
    recipe: Recipe,
    terminal: TerminalOptions,
    tools: ToolOptions,
    *,
    model_named: bool,
    count: int,
    repairs: int,
    budget: int | None,
    concurrency: int | None = None,
    progress: Progress = no_progress,
) -> TerminalSynthesis | ToolSynthesis:
    """Have the recipe's model write tasks into `out`. `kind` is `terminal` or `tools`.

    `terminal` and `tools` have each kind's own options, and those of the other kind must be unset.
    `model_named` says whether a command-line option named the model. `count` is the number of terminal tasks
    or of families of tool tasks to ask for. `repairs` is how often a faulty draft may be rewritten, and
    `budget` is the most tokens to spend.
    """
    if not uses_model(recipe, named=model_named):
        raise InputError("synth needs a model; give --model NAME and --base-url http://HOST:PORT/v1")
    kind = kind.strip().lower()
    refuse_other_kinds_options(kind, {"terminal": asdict(terminal), "tools": asdict(tools)})
    if kind == "tools":
        given = {name: value for name, value in asdict(tools).items() if value is not None}
        bands = parse_bands(given.pop("band", ()))
        tool_settings = ToolSynthSettings(
            count=count, repairs=repairs, budget=budget, bands=tuple(bands), **given
        )
        return synthesize_tools(out, recipe, tool_settings, concurrency=concurrency, progress=progress)
    settings = TerminalSynthSettings(
        count=count,
        repairs=repairs,
        budget=budget,
        axes=choose(terminal.axis or ()),
        base_image=terminal.base_image or IMAGE,
        review=not terminal.no_review,
    )
    audit_settings = AuditSettings(repeats=terminal.repeats)
    return synthesize_terminal(
        out, recipe, settings, audit_settings, concurrency=concurrency, progress=progress
    )


def refuse_other_kinds_options(kind: str, options_by_kind: Mapping[str, Mapping[str, object]]) -> None:
    """Refuse an unknown kind, and any option that was given although it belongs to another kind."""
    if kind not in options_by_kind:
        raise InputError(f"--kind {kind}: a model writes {' or '.join(options_by_kind)} tasks; choose one")
    for owner, options in options_by_kind.items():
        for name, value in options.items():
            # An option that is left out is None, or False if it is a flag. Zero and "" were given.
            is_given = value is not None and value is not False
            if is_given and owner != kind:
                flag = "--" + name.replace("_", "-")
                raise InputError(f"{flag} is for --kind {owner}; drop it, or give that kind")


def parse_bands(texts: Iterable[str]) -> list[Band]:
    """Return each tier's band of pass rates: the default one, unless a `TIER=LOW-HIGH` replaces it."""
    bands = list(BANDS)
    tiers = [str(tier) for tier in range(len(bands))]
    for text in texts:
        tier, _, rates = (part.strip() for part in text.partition("="))
        band = parse_band(rates)
        if tier not in tiers or not band:
            raise InputError(
                f"--band {text!r}: give a tier from 0 to {tiers[-1]} and two rates, as in 2=0.3-0.7"
            )
        bands[int(tier)] = band
    return bands
