"""Write the model card, which is the README.md of exported weights.

The card is meant to be published, so it holds no path, address, command or prompt of the run. A gate is here
the statistical comparison of a stage's held-out scores with those of the stage before. A score is labelled
`proxy` if it does not count as a result on a benchmark.
"""

import html
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from shellcamp.evals.identity import model_identity
from shellcamp.evals.report import Report
from shellcamp.evals.results import STAGES
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.section import Flag
from shellcamp.runs.outcome import Outcome, read_outcome
from shellcamp.store.checkpoints import step_of
from shellcamp.store.documents import read_document
from shellcamp.store.lineage import ancestors
from shellcamp.store.runs import Manifest, read_manifest

_SHOWN_SECTIONS = (
    "seed",
    "model",
    "sampling",
    "agent",
    "tasks",
    "learner",
    "sft",
    "teacher",
    "distill",
    "rl",
    "reward",
    "eval",
)
"""The parts of a recipe that a card shows. The others describe the machine."""
_PRIVATE_NAME = re.compile(
    r"(^|[._])(url|env|hosts|command|install|reset|device|weights|trust_remote_code)($|\.)"
)
"""Matches a dotted key in which any name is one of these words, or ends in `_` and such a word."""
_URL = re.compile(r"\w[\w+.-]*://\S*")
_PATH_FOLDERS = re.compile(r"(?<![\w.-])(?:~\w*|\.\.?)?/(?:[^\s/]+/+)*(?=[^\s/])")
"""Matches all but the last part of a path that begins with `/`, `~`, `./` or `../`."""
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_BARE_TOML_KEY = re.compile(r"[\w-]+")
_SHORT_WORD = re.compile(r"[\w.:,@-]{1,40}")
"""Matches a value that is a choice or a name, and not free text."""
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])")
"""Matches a character that Markdown acts on. An underscore inside a word is harmless."""
_MAX_FAMILIES = 20
_DATA_HEADING = "\n## Training data\n"


def model_card(checkpoint: Path) -> str:
    """Return the card, in Markdown, for a checkpoint whose path is RUN/STAGE/step-N."""
    run, stage = checkpoint.parent.parent, checkpoint.parent.name
    manifest = read_manifest(run)
    stages = STAGES[: STAGES.index(stage) + 1]
    *earlier_checkpoints, base = ancestors(str(checkpoint))
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["shellcamp"]}
    if _HUB_NAME.fullmatch(base):
        metadata["base_model"] = base
        base_name = _escape(base)
    else:
        base_name = f"{_escape(Path(base).name)} (a local folder)"
    lines = [
        "---",
        yaml.safe_dump(metadata).strip(),
        "---",
        f"\n# {_escape(Path(base).name)}, trained as an agent\n",
        f"- Base model: {base_name}. Its licence applies.",
        *(
            f"- Trained before in another run, up to {_escape('/'.join(Path(earlier).parts[-2:]))}."
            for earlier in earlier_checkpoints
        ),
        f"- Weights: step {step_of(checkpoint)} of the {stage} stage, with any adapter merged in.",
        f"- Trained with shellcamp {_escape(manifest.version)}.",
        _DATA_HEADING,
        *_data_lines(run, manifest, stages),
        "\n## Scores\n",
        *_score_lines(checkpoint, manifest, stages),
        "\n## Recipe\n",
        "Without the machine's settings, addresses and free text. Paths are cut to their last part.\n",
        "```toml",
        *_recipe_lines(manifest.settings, later_stages=set(STAGES) - set(stages)),
        "```",
    ]
    return "\n".join(lines) + "\n"


def with_usage(card: str, usage: str) -> str:
    """Add a first section to a card, which shows how to use the model."""
    return card.replace(_DATA_HEADING, f"\n## Use\n\n{usage}\n{_DATA_HEADING}", 1)


def may_be_same_card(written: bytes, card: str) -> bool:
    """Tell whether a card that was written could be this one with a section on usage."""
    head, _, tail = card.encode(errors="replace").partition(_DATA_HEADING.encode())
    return written.startswith(head) and written.endswith(tail)


def _data_lines(run: Path, manifest: Manifest, stages: tuple[str, ...]) -> Iterator[str]:
    """Describe the training tasks, and the data of each stage that led to the checkpoint."""
    tasks = manifest.tasks.values()
    if tasks:
        kind_counts = sorted(Counter(task.kind for task in tasks).items())
        family_counts = Counter(task.family for task in tasks).most_common()
        kinds = [f"{count} {_escape(kind)}" for kind, count in kind_counts]
        families = [f"{_escape(family)} ({count})" for family, count in family_counts[:_MAX_FAMILIES]]
        if len(family_counts) > _MAX_FAMILIES:
            families.append("...")
        yield f"- Training tasks: {', '.join(kinds)}. Families: {', '.join(families)}."
    sft_sources = ["the tasks' solutions"] if manifest.settings.get("sft.demonstrations") else []
    sft_sources += [_escape(Path(path).name) for path in manifest.settings.get("sft.data") or ()]
    teacher = _teacher(manifest.settings)
    sources = {
        "sft": sft_sources,
        "distill": [f"the successes of {teacher}" if teacher else "the model's own successes"],
    }
    for stage in stages:
        file = run / stage / "data.json"
        if stage in sources and file.exists():
            sizes = read_document(file)
            yield (
                f"- {stage}: {sizes['examples']} examples with {sizes['trained_tokens']} trained tokens, "
                f"from {', '.join(sources[stage])}."
            )
    if "rl" in stages:
        judged = "with their rewards"
        if manifest.settings.get("rl.distill.weight"):
            judged = f"scored token by token by {teacher}"
            if manifest.settings["rl.distill.reward_weight"] or manifest.settings["rl.distill.steps"]:
                judged += ", and with their rewards"
        yield f"- rl: the model's own attempts at the training tasks, {judged}."


def _teacher(settings: Mapping[str, Any]) -> str:
    """Describe the run's teacher, or return "" if it has none."""
    name = settings.get("teacher.model.name")
    model = (
        f"the teacher {_escape(_public_value('teacher.model.name', name))}" if name else "the model itself"
    )
    if settings.get("teacher.hint"):
        return f"{model} with a hint"
    return model if name else ""


class _ScoreRow(NamedTuple):
    """The score of one stage on one set of tasks."""

    stage: str
    set_title: str
    report: Report
    is_this_model: bool


def _score_lines(checkpoint: Path, manifest: Manifest, stages: tuple[str, ...]) -> Iterator[str]:
    """Show the held-out scores and gates of the stages that led to the checkpoint, and their labels."""
    outcome = read_outcome(checkpoint.parent.parent)
    rows = list(_score_rows(outcome, stages, model_identity(str(checkpoint))["model.weights"]))
    is_evaluated = any(row.is_this_model for row in rows)
    if not is_evaluated:
        yield "These weights were not evaluated.\n"
    if not rows:
        return
    yield "| Stage | Tasks | Mean reward | 95% interval | Errors as zero | Passed | Errors | Label |"
    yield "|---|---|---|---|---|---|---|---|"
    yield from map(_table_line, rows)
    yield "\nMeans and intervals are over tasks. An error is an attempt that got no verdict.\n"
    yield from _gate_lines(outcome, stages if is_evaluated else stages[:-1])
    reasons = dict.fromkeys(reason for row in rows for reason in row.report.label_reasons)
    if reasons:
        yield "\nA score labelled proxy is not a benchmark result. The reasons:\n"
        for reason in reasons:
            yield f"- {_escape(_without_paths(reason, manifest.settings))}"


def _score_rows(outcome: Outcome, stages: tuple[str, ...], weights: object) -> Iterator[_ScoreRow]:
    """Yield the score of each stage on each set of tasks.

    `weights` is the digest of the exported checkpoint. The last stage may have been evaluated at another of
    its checkpoints, so its scores are yielded only if their digest is the same.
    """
    reports_by_set = {}
    for name, scores in outcome.sets.items():
        title = "held out" if name == "held_out" else f"held out as {_escape(name)}"
        reports_by_set[title] = scores.stages
    reports_by_set["unseen families"] = outcome.unseen
    for title, reports in reports_by_set.items():
        for stage in stages:
            if stage not in reports:
                continue
            if stage != stages[-1]:
                yield _ScoreRow(stage, title, reports[stage], is_this_model=False)
            elif read_manifest(reports[stage].path).settings.get("model.weights") == weights:
                yield _ScoreRow(stage, title, reports[stage], is_this_model=True)


def _table_line(row: _ScoreRow) -> str:
    report = row.report
    stage = f"{row.stage} (this model)" if row.is_this_model else row.stage
    benchmark = f" of {_escape(report.benchmark)}" if report.benchmark else ""
    return (
        f"| {stage} | {report.tasks} {row.set_title}{benchmark} | {_number(report.mean)} | "
        f"{_interval(report.ci95)} | {_number(report.mean_errors_as_zero)} | "
        f"{report.passed} of {report.attempts} | {report.errors} | {report.label} |"
    )


def _gate_lines(outcome: Outcome, stages: tuple[str, ...]) -> Iterator[str]:
    for name, scores in outcome.sets.items():
        where = f" on {_escape(name)}" if len(outcome.sets) > 1 else ""
        for stage in stages:
            if gate := scores.gates.get(stage):
                yield (
                    f"- Gain of {stage} over the stage before{where}, paired by task: {_number(gate.delta)} "
                    f"{_interval(gate.ci95)}, {gate.verdict}."
                )


def _recipe_lines(settings: Mapping[str, Any], later_stages: set[str]) -> Iterator[str]:
    """Write the public settings as TOML, without those of the stages that came after the checkpoint."""
    for key, value in sorted(settings.items()):
        section = key.partition(".")[0]
        if section in later_stages or _is_private(key) or value in (None, "", []):
            continue
        parts = [part if _BARE_TOML_KEY.fullmatch(part) else json.dumps(part) for part in key.split(".")]
        yield f"{'.'.join(parts)} = {json.dumps(_public_value(key, value))}".replace("<", "\\u003c")


def _is_private(key: str) -> bool:
    """Tell whether a card leaves a setting out.

    A recipe's field may be flagged as a URL or a secret, but some keys have no field to flag: the entries of
    a table that takes any key, such as `agent.options.env`, and the stored `model.weights`. So the words in
    the key's name are checked too.
    """
    if key.partition(".")[0] not in _SHOWN_SECTIONS or _PRIVATE_NAME.search(key):
        return True
    setting = find_setting(key)
    return setting.has(Flag.URL) or setting.has(Flag.SECRET)


def _public_value(key: str, value: Any) -> Any:
    """Return a setting's value as the card shows it. Addresses, tables and free text become "..."."""
    if isinstance(value, list):
        return [_public_value(key, item) for item in value]
    if isinstance(value, int | float):
        return value
    if not isinstance(value, str) or _URL.search(value):
        return "..."
    if _is_path(key):
        return value if key.endswith("model.name") and _HUB_NAME.fullmatch(value) else Path(value).name
    return value if _SHORT_WORD.fullmatch(value) and not key.endswith(".system") else "..."


def _is_path(key: str) -> bool:
    return find_setting(key).has(Flag.PATH)


def _without_paths(text: str, settings: Mapping[str, Any]) -> str:
    """Cut each path in a text to its last part, and replace each address by "...".

    The paths in the run's settings go first, since no pattern can tell where a path with spaces ends.
    """
    paths = [value for key, value in settings.items() if _is_path(key) and isinstance(value, str)]
    for path in sorted(paths, key=len, reverse=True):
        if "/" in path:
            text = text.replace(path, "..." if _URL.match(path) else Path(path).name)
    return _PATH_FOLDERS.sub("", _URL.sub("...", text))


def _escape(text: str) -> str:
    """Put a text on one line, and escape all that Markdown or HTML would act on."""
    one_line = html.escape(" ".join(text.split()), quote=False)
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _interval(bounds: tuple[float, float] | None) -> str:
    return "-" if bounds is None else f"[{_number(bounds[0])}, {_number(bounds[1])}]"
