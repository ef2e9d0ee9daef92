"""A campaign: its goal, what it has shown, and each trial with its gates and its lesson."""

import json
from collections.abc import Sequence

from shellcamp.core.trials import Gate, GateName, Trial
from shellcamp.store.campaigns import MEMORY, STATUS, CampaignMemory
from shellcamp.viewer.charts import curve, interval_bar
from shellcamp.viewer.markup import Node, badge, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import Page, Request, gain, interval, label_badge, number, status_badge
from shellcamp.viewer.site import NotFound

_GATES: dict[GateName, str] = {
    "smoke": "Smoke",
    "dev": "Development",
    "held_out": "Held-out",
    "benchmark": "Benchmark",
}


def read_memory(request: Request) -> CampaignMemory:
    request.site.file(request.folder / MEMORY)
    if not request.site.holds(request.folder / STATUS):
        raise NotFound(f"{STATUS} links out of the folder.")
    return CampaignMemory(request.folder)


def _link(request: Request, text: Node, folder: str, view: str = "", **query: str) -> Node:
    path = request.folder / folder
    there = folder and path.is_dir() and request.site.holds(path)
    return request.link(text, view, path, **query) if there else text


def _gate(request: Request, gate: Gate, trials: Sequence[Trial]) -> Sequence[Node]:
    rival = next((trial for trial in trials if trial.number == gate.against), None)
    # A campaign asks more than the interval does, so the gate's outcome stands for the verdict.
    change: Node = gain(gate.verdict, gate=False) if gate.verdict else None
    if change and rival:
        # The base model is scored on a gate's tasks only once a trial gets there, and has no record of it.
        own = rival.gate(gate.name)
        before = request.folder / (own.folder if own and own.folder else f"{rival.folder}/{gate.name}")
        if before.is_dir():
            change = _link(request, change, gate.folder, "compare", before=request.site.address(before))
    if gate.verdict and (count := gate.verdict.errors_before + gate.verdict.errors_after):
        change = join(change, " ", badge(join("errors: ", count), "warn"))
    scored = gate.score is not None
    return (
        _link(request, _GATES[gate.name], gate.folder),
        status_badge(gate.outcome),
        h("b", number(gate.score)) if scored else None,
        h("span", label_badge(gate.label), title="; ".join(gate.label_reasons)) if scored else None,
        join(interval_bar(gate.score, gate.ci95), h("div", interval(gate.ci95))),
        join(change and h("div", change), quiet(gate.explanation)),
    )


def _trial(request: Request, trial: Trial, trials: Sequence[Trial]) -> Node:
    origin = f"{trial.stage} from trial {trial.start}, " if trial.stage else ""
    notes = {"Diagnosis": trial.diagnosis, "Hypothesis": trial.hypothesis, "Lesson": trial.lesson}
    changes = [h("code.change", f"{key} = {json.dumps(value)}") for key, value in trial.changes.items()]
    gates = [_gate(request, gate, trials) for gate in trial.gates]
    return h(
        "article.card",
        h(
            "header",
            h("b", _link(request, f"Trial {trial.number}", f"{trial.folder}/run")),
            status_badge(trial.outcome),
            quiet(f"{origin}{trial.seconds / 60:.1f} min"),
        ),
        (h("p", quiet(name, ": "), text) for name, text in notes.items() if text),
        h("p", changes) if changes else None,
        table(("Gate", "", "#Score", "", "95% interval", "Against the best so far"), gates),
    )


def _curve(trials: Sequence[Trial], name: GateName) -> Node:
    gates = {float(t.number): gate for t in trials if (gate := t.gate(name)) and gate.score is not None}
    spans = {at: gate.ci95 for at, gate in gates.items() if gate.ci95}
    points = [(at, gate.score) for at, gate in gates.items()]
    return curve(f"{_GATES[name]} score", points, share=True, spans=spans, unit="trial")


def campaign(request: Request) -> Page:
    memory = read_memory(request)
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
    curves = [_curve(standing.trials, name) for name in _GATES if name != "smoke"]
    blockers = [(each.name, each.reason, each.action) for each in standing.blockers]
    shown, pager = request.paged(standing.trials[::-1])
    stop = standing.stop
    body = (
        h("p.lead", standing.goal),
        h("p.label-line", standing.label and label_badge(standing.label), " ", standing.claim),
        tiles(facts),
        notice(f"Stopped ({stop.reason}): {stop.explanation}", tone="") if stop else None,
        notice(f"Last at work on {status['doing']}{progress}", tone="") if status.get("doing") else None,
        section("Blockers", table(("What", "Why", "Next action"), blockers)),
        section("Scores", h("div.charts", curves)) if any(curves) else None,
        section("Trials", (_trial(request, trial, standing.trials) for trial in shown), pager),
    )
    return Page(request.folder.name, body, "campaign")
