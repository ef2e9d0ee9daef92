"""A model card that can be published: no path, address, command or prompt of the run is in it."""

import html
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from shellcamp.evals.identity import model_identity
from shellcamp.evals.report import Report
from shellcamp.evals.results import STAGES
from shellcamp.recipe.keys import find_setting
from shellcamp.recipe.section import Flag
from shellcamp.runs.outcome import read_outcome
from shellcamp.store.checkpoints import step_of
from shellcamp.store.documents import read_document
from shellcamp.store.lineage import ancestors
from shellcamp.store.runs import Manifest, read_manifest

_SECTIONS = (
    "seed",
    "model",
    "sampling",
    "agent",
    "tasks",
    "learner",
    "sft",
    "distill",
    "rl",
    "reward",
    "eval",
)
_PRIVATE = re.compile(r"(^|[._])(url|env|hosts|command|install|reset|device|weights)($|\.)")
_URL = re.compile(r"\w[\w+.-]*://\S*")
_PATH = re.compile(r"(?<![\w.-])(?:~\w*|\.\.?)?/(?:[^\s/]+/+)*(?=[^\s/])")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MOST_FAMILIES = 20


def model_card(checkpoint: Path) -> str:
    """`checkpoint` is RUN/STAGE/step-N."""
    run, stage = checkpoint.parent.parent, checkpoint.parent.name
    manifest, stages = read_manifest(run), STAGES[: STAGES.index(stage) + 1]
    *earlier, base = ancestors(str(checkpoint))
    head = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["shellcamp"]}
    on_hub = bool(_HUB_NAME.fullmatch(base))
    name = _text(base) if on_hub else f"{_text(Path(base).name)} (a local folder)"
    lines = [
        "---",
        yaml.safe_dump(head | ({"base_model": base} if on_hub else {})).strip(),
        "---",
        f"\n# {_text(Path(base).name)}, trained as an agent\n",
        f"- Base model: {name}. Its licence applies.",
        *(
            f"- Trained before in another run, up to {_text('/'.join(Path(each).parts[-2:]))}."
            for each in earlier
        ),
        f"- Weights: step {step_of(checkpoint)} of the {stage} stage, with any adapter merged in.",
        f"- Trained with shellcamp {_text(manifest.version)}.",
        "\n## Training data\n",
        *_data(run, manifest, stages),
        "\n## Scores\n",
        *_scores(checkpoint, manifest, stages),
        "\n## Recipe\n",
        "Without the machine's settings, addresses and free text. Paths are cut to their last part.\n",
        "```toml",
        *_recipe(manifest.settings, set(STAGES) - set(stages)),
        "```",
    ]
    return "\n".join(lines) + "\n"


def _data(run: Path, manifest: Manifest, stages: tuple[str, ...]) -> Iterator[str]:
    tasks = manifest.tasks.values()
    if families := Counter(task.family for task in tasks).most_common():
        kinds = ", ".join(f"{n} {_text(kind)}" for kind, n in sorted(Counter(t.kind for t in tasks).items()))
        some = ", ".join(f"{_text(family)} ({n})" for family, n in families[:_MOST_FAMILIES])
        more = ", ..." * (len(families) > _MOST_FAMILIES)
        yield f"- Training tasks: {kinds}. Families: {some}{more}."
    sources = {"distill": ["the model's own successes"]}
    sources["sft"] = ["the tasks' solutions"] * bool(manifest.settings.get("sft.demonstrations"))
    sources["sft"] += [_text(Path(path).name) for path in manifest.settings.get("sft.data") or ()]
    for stage in stages:
        if stage in sources and (file := run / stage / "data.json").exists():
            sizes = read_document(file)
            yield (
                f"- {stage}: {sizes['examples']} examples with {sizes['trained_tokens']} trained tokens, "
                f"from {', '.join(sources[stage])}."
            )
    if "rl" in stages:
        yield "- rl: the model's own attempts at the training tasks, with their rewards."


def _scores(checkpoint: Path, manifest: Manifest, stages: tuple[str, ...]) -> Iterator[str]:
    outcome, weights = (
        read_outcome(checkpoint.parent.parent),
        model_identity(str(checkpoint))["model.weights"],
    )
    rows: list[tuple[str, str, Report]] = []
    evaluated = False
    titles = {
        name: "held out" if name == "held_out" else f"held out as {_text(name)}" for name in outcome.sets
    }
    scored = {titles[name]: scores.stages for name, scores in outcome.sets.items()}
    for tasks, reports in (scored | {"unseen families": outcome.unseen}).items():
        for stage in filter(reports.__contains__, stages):
            if stage != stages[-1]:
                rows.append((stage, tasks, reports[stage]))
            elif read_manifest(reports[stage].path).settings.get("model.weights") == weights:
                rows.append((f"{stage} (this model)", tasks, reports[stage]))
                evaluated = True
    if not evaluated:
        yield "These weights were not evaluated.\n"
    if not rows:
        return
    yield "| Stage | Tasks | Mean reward | 95% interval | Errors as zero | Passed | Errors | Label |"
    yield "|---" * 8 + "|"
    for stage, tasks, each in rows:
        benchmark = f" of {_text(each.benchmark)}" if each.benchmark else ""
        yield (
            f"| {stage} | {each.tasks} {tasks}{benchmark} | {_number(each.mean)} | {_interval(each.ci95)} | "
            f"{_number(each.mean_errors_as_zero)} | {each.passed} of {each.attempts} | "
            f"{each.errors} | {each.label} |"
        )
    yield "\nMeans and intervals are over tasks. An error is an attempt that got no verdict.\n"
    for name, scores in outcome.sets.items():
        where = f" on {_text(name)}" if len(outcome.sets) > 1 else ""
        for stage in filter(scores.gates.__contains__, stages if evaluated else stages[:-1]):
            gate = scores.gates[stage]
            yield (
                f"- Gain of {stage} over the stage before{where}, paired by task: {_number(gate.delta)} "
                f"{_interval(gate.ci95)}, {gate.verdict}."
            )
    if reasons := dict.fromkeys(reason for *_, each in rows for reason in each.label_reasons):
        yield "\nA score labelled proxy is not a benchmark result. The reasons:\n"
        yield from (f"- {_text(_without_paths(reason, manifest.settings))}" for reason in reasons)


def _recipe(settings: Mapping[str, Any], later: set[str]) -> Iterator[str]:
    for key, value in sorted(settings.items()):
        section = key.partition(".")[0]
        if section not in _SECTIONS or section in later or _PRIVATE.search(key) or value in (None, "", []):
            continue
        name = ".".join(
            part if re.fullmatch(r"[\w-]+", part) else json.dumps(part) for part in key.split(".")
        )
        yield f"{name} = {json.dumps(_public(key, value))}".replace("<", "\\u003c")


def _public(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_public(key, each) for each in value]
    if isinstance(value, int | float):
        return value
    if not isinstance(value, str) or _URL.search(value):
        return "..."
    if _is_path(key):
        return value if key == "model.name" and _HUB_NAME.fullmatch(value) else Path(value).name
    return value if re.fullmatch(r"[\w.:,@-]{1,40}", value) and not key.endswith(".system") else "..."


def _is_path(key: str) -> bool:
    return find_setting(key).has(Flag.PATH)


def _without_paths(text: str, settings: Mapping[str, Any]) -> str:
    """The run's own paths go first, since no pattern can tell where one with spaces ends."""
    paths = [value for key, value in settings.items() if _is_path(key) and isinstance(value, str)]
    for path in sorted((path for path in paths if "/" in path), key=len, reverse=True):
        text = text.replace(path, "..." if _URL.match(path) else Path(path).name)
    return _PATH.sub("", _URL.sub("...", text))


def _text(text: str) -> str:
    """On one line, and with nothing that Markdown or HTML would act on."""
    plain = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", plain)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def _interval(bounds: tuple[float, float] | None) -> str:
    return "-" if bounds is None else f"[{_number(bounds[0])}, {_number(bounds[1])}]"
