"""The page of a campaign: its goal, what it has shown, and each trial with its gates and its lesson.

A campaign runs trials, each of which trains an earlier checkpoint further. A gate is here a hurdle that a
trial must clear: a short smoke run, the development tasks, the held-out tasks or the benchmark. A blocker is
something that the campaign lacks, such as a GPU.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from shellcamp.core.trials import Gate, GateName, Trial
from shellcamp.store.campaigns import MEMORY, STATUS, CampaignMemory
from shellcamp.viewer.charts import Point, curve, interval_bar
from shellcamp.viewer.markup import Node, badge, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import Page, PageRequest, change, interval, label_badge, number, status_badge
from shellcamp.viewer.site import NotFound, Site

_GATE_TITLES: dict[GateName, str] = {
    "smoke": "Smoke",
    "dev": "Development",
    "held_out": "Held-out",
    "benchmark": "Benchmark",
}


def read_memory(site: Site, folder: Path) -> CampaignMemory:
    """Read a campaign's journal, after checking that its files lie within the folder that is viewed."""
    site.file(folder / MEMORY)
    if not site.contains(folder / STATUS):
        raise NotFound(f"{STATUS} links out of the folder.")
    return CampaignMemory(folder)


def _link_if_present(request: PageRequest, text: Node, folder: str, view: str = "", **query: str) -> Node:
    """Link the text to one of the campaign's folders if that exists, and otherwise return the text alone."""
    path = request.folder / folder
    if folder and path.is_dir() and request.site.contains(path):
        return request.link(text, view, path, **query)
    return text


def _gate_cells(request: PageRequest, gate: Gate, trials: Sequence[Trial]) -> Sequence[Node]:
    scored = gate.score is not None
    return (
        _link_if_present(request, _GATE_TITLES[gate.name], gate.folder),
        status_badge(gate.outcome),
        h("b", number(gate.score)) if scored else None,
        h("span", label_badge(gate.label), title="; ".join(gate.label_reasons)) if scored else None,
        join(interval_bar(gate.score, gate.ci95), h("div", interval(gate.ci95))),
        join(_gain_over_best(request, gate, trials), quiet(gate.explanation)),
    )


def _gain_over_best(request: PageRequest, gate: Gate, trials: Sequence[Trial]) -> Node:
    """Show a gate's gain over the trial that was the best at the time, with a link to the comparison."""
    if not gate.verdict:
        return None
    # The comparison's own pass or fail is hidden, since a campaign's gates decide by other rules. The row
    # shows the gate's outcome instead.
    shown: Node = change(gate.verdict.delta, gate.verdict.ci95)
    by_number = {trial.number: trial for trial in trials}
    if gate.against in by_number:
        before = request.folder / _evaluation_folder(by_number[gate.against], gate.name)
        if before.is_dir():
            shown = _link_if_present(
                request, shown, gate.folder, "compare", before=request.site.address(before)
            )
    if errors := gate.verdict.errors_before + gate.verdict.errors_after:
        shown = join(shown, " ", badge(join("errors: ", errors), "warn"))
    return h("div", shown)


def _evaluation_folder(trial: Trial, name: GateName) -> str:
    """Return where a trial was evaluated on a gate's tasks."""
    gate = trial.gate(name)
    if gate and gate.folder:
        return gate.folder
    # Trial 0, the base model, is scored on the held-out tasks only when a later trial is compared with it.
    # That adds no gate to its record, so the folder is found by its name.
    return f"{trial.folder}/{name}"


def _trial_card(request: PageRequest, trial: Trial, trials: Sequence[Trial]) -> Node:
    origin = f"{trial.stage} from trial {trial.start}, " if trial.stage else ""
    notes = {"Diagnosis": trial.diagnosis, "Hypothesis": trial.hypothesis, "Lesson": trial.lesson}
    changes = [h("code.change", f"{key} = {json.dumps(value)}") for key, value in trial.changes.items()]
    gates = [_gate_cells(request, gate, trials) for gate in trial.gates]
    return h(
        "article.card",
        h(
            "header",
            h("b", _link_if_present(request, f"Trial {trial.number}", f"{trial.folder}/run")),
            status_badge(trial.outcome),
            quiet(f"{origin}{trial.seconds / 60:.1f} min"),
        ),
        (h("p", quiet(name, ": "), text) for name, text in notes.items() if text),
        h("p", changes) if changes else None,
        table(("Gate", "", "#Score", "", "95% interval", "Against the best so far"), gates),
    )


def _score_curve(trials: Sequence[Trial], name: GateName) -> Node:
    """Draw the scores at one gate, by trial."""
    points: list[Point] = []
    intervals = {}
    for trial in trials:
        gate = trial.gate(name)
        if gate and gate.score is not None:
            points.append((trial.number, gate.score))
            if gate.ci95:
                intervals[float(trial.number)] = gate.ci95
    return curve(f"{_GATE_TITLES[name]} score", points, share=True, intervals=intervals, unit="trial")


def campaign_page(request: PageRequest) -> Page:
    """Show where a campaign stands, and then its trials, the newest first."""
    memory = read_memory(request.site, request.folder)
    standing = memory.standing()
    facts: dict[str, Node] = {
        "Goal": badge("met", "good") if standing.goal_met else badge("not met"),
        "Best": f"trial {standing.best}" if standing.best else "none yet",
        "Trials": sum(1 for trial in standing.trials if trial.number),
        "Minutes": f"{standing.minutes:,.1f}",
        "Uses of held-out tasks": standing.uses.get("held_out", 0),
    }
    status = memory.status()
    progress = f" ({status.get('done')} of {status['total']})" if status.get("total") else ""
    curves = [_score_curve(standing.trials, name) for name in _GATE_TITLES if name != "smoke"]
    blockers = [(blocker.name, blocker.reason, blocker.action) for blocker in standing.blockers]
    shown, pager = request.within("Trials").paged(standing.trials[::-1])
    stop = standing.stop
    body = (
        h("p.lead", standing.goal),
        h("p.label-line", label_badge(standing.label) if standing.label else None, " ", standing.claim),
        tiles(facts),
        notice(f"Stopped ({stop.reason}): {stop.explanation}", tone="") if stop else None,
        notice(f"Last at work on {status['doing']}{progress}", tone="") if status.get("doing") else None,
        section("Blockers", table(("What", "Why", "Next action"), blockers)),
        section("Scores", h("div.charts", curves)) if any(curves) else None,
        section("Trials", (_trial_card(request, trial, standing.trials) for trial in shown), pager),
    )
    return Page(request.folder.name, body, "campaign")
