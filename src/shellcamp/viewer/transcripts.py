"""What an agent did, and what it was given for it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from shellcamp.core.records import Message, Rollout, Turn
from shellcamp.core.text import head_and_tail
from shellcamp.store.documents import read_document
from shellcamp.store.index import Row
from shellcamp.viewer.markup import Html, Node, badge, fold, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import Page, Request, guarded, number, reward_badge
from shellcamp.viewer.reading import Transcript, arguments_of, name_of, read_rollout, read_row
from shellcamp.viewer.site import NotFound

MAX_CHARACTERS = 20_000
_ROLES = {"system": "System", "user": "User", "assistant": "Agent", "tool": "Output"}


def block(request: Request, text: str, kind: str = "") -> Node:
    if len(text) <= MAX_CHARACTERS or request["full"]:
        return h(f"pre.{kind}", text) if text else None
    whole = request.changed(join("Show all ", len(text), " characters"), full=1)
    return h(f"pre.{kind}", head_and_tail(text, MAX_CHARACTERS)), h("p", whole)


def _message(request: Request, message: Message, *marks: Node, output: bool = False) -> Html:
    parts: list[Node] = [block(request, message.content)]
    if message.reasoning:
        parts.insert(0, fold("Reasoning", block(request, message.reasoning, "reasoning"), shown=True))
    for call in message.tool_calls:
        given = arguments_of(call.arguments)
        bare = list(given) in (["command"], ["code"])
        text = "\n".join(value if bare else f"{key}: {value}" for key, value in given.items())
        parts.append(h("div.call", h("code", call.name), block(request, text)))
    content, who = join(parts) or quiet("empty"), _ROLES["tool" if output else message.role]
    if message.role == "system":
        return h(f"div.message.{message.role}", fold(join(who, quiet(" ", message.content[:200])), content))
    return h(f"div.message.{message.role}", h("div.who", who, marks), content)


def _marks(rollout: Rollout, index: int, turn: Turn) -> Iterator[Node]:
    yield quiet(f"turn {index + 1}", f", {turn.tokens:,} token{'s' * (turn.tokens > 1)}" * bool(turn.tokens))
    if turn.aside:
        yield badge("aside")
    if turn.truncated:
        yield badge("cut short", "warn")
    for tool in sorted({call.tool for call in rollout.calls or () if call.turn == index and call.failed}):
        yield badge(f"{tool} failed", "bad")
    if index in rollout.submissions:
        yield badge("handed in")


def conversation(request: Request, transcript: Transcript, *, brief: bool = False) -> Node:
    """With `brief`, the prompt is folded, as it is much the same in each column."""
    rollout = transcript.rollout
    acted = {call.turn for call in rollout.calls or ()} - {None}
    parts: list[Node] = []
    for index, turn in enumerate(rollout.turns):
        if index and turn.parent != index - 1:
            fork = (
                "The history starts anew" if turn.parent is None else f"Branches from turn {turn.parent + 1}"
            )
            parts.append(h("p.branch", fork))
        if turn.tools and not brief:
            tools = table(("Tool", "Description"), ((h("code", t.name), t.description) for t in turn.tools))
            parts.append(h("div.message.system", fold(join("Tools", quiet(" ", len(turn.tools))), tools)))
        # An agent that writes commands in fences gets their output as the user's.
        ran = turn.parent in acted and turn.parent not in rollout.submissions and len(turn.messages) == 1
        prompt = [_message(request, each, output=ran and each.role == "user") for each in turn.messages]
        if brief and turn.parent is None and len(prompt) > 1:
            prompt[:-1] = [h("div.message.system", fold("Earlier in the prompt", prompt[:-1]))]
        parts += (prompt, _message(request, turn.reply, *_marks(rollout, index, turn)))
    parts += (_message(request, each) for each in transcript.after)
    return h("div.conversation", parts or h("p", quiet("No turn of a model was recorded.")))


def _faults(request: Request, rollout: Rollout) -> Iterator[Node]:
    if rollout.reward is None:
        why = block(request, rollout.error or "")
        yield h(
            "div.notice.warn", h("b", "No verdict", rollout.error_kind and f": {rollout.error_kind}"), why
        )
    yield (notice(f"Tampered with the tests: {each}", tone="bad") for each in rollout.tampering)
    yield (notice(each) for each in rollout.warnings)
    yield (notice(each, tone="") for each in rollout.notes)
    if rollout.earlier_errors:
        yield fold(
            "Errors of earlier tries", (block(request, each, "log") for each in rollout.earlier_errors)
        )


def _grading(request: Request, transcript: Transcript, *, brief: bool = False) -> Node:
    scores = transcript.rollout.scores
    # The scores of one verifier all carry its log.
    names = {score.explanation: score.name for score in reversed(scores) if score.explanation}
    logs = {f"Verifier log{f': {name}' * (len(names) > 1)}": log for log, name in reversed(names.items())}
    rows = [(each.name, quiet("no verdict") if each.value is None else number(each.value)) for each in scores]
    return table(("Score", "#Value"), rows if len(rows) > brief else ()), [
        fold(name, block(request, log, "log"), shown=not brief)
        for name, log in (logs | transcript.logs).items()
        if log
    ]


def _payment(request: Request, folder: Path, name: str) -> Node:
    if not request.site.has(file := folder / "payments" / name):
        return None
    from shellcamp.rewards.payment import Payment  # It brings the judge's client, which few runs need.

    paid = Payment.model_validate(read_document(file))
    rows: list[Sequence[Node]] = [("earned", "forfeited" * paid.forfeited, number(paid.earned))]
    for part, each in paid.parts.items():
        value = quiet("does not apply") if each.value is None else number(each.value)
        rows.append((part, f"weight {each.weight:g}", value))
    if paid.judgement:
        for behaviour, mark in paid.judgement.marks.items():
            rows.append(
                (behaviour, mark.evidence, number(mark.score) if mark.applicable else "not applicable")
            )
        rows.append(("judge's bonus", paid.judgement.error, number(paid.bonus, "+")))
    if paid.length_penalty:
        rows.append(("length penalty", "", number(-paid.length_penalty, "+")))
    return table(
        ("Paid in training", "", "#Value"), [*rows, (h("b", "total"), "", h("b", number(paid.total)))]
    )


def rollout(request: Request) -> Page:
    site, folder, name = request.site, request.folder, request["name"]
    if site.kind(folder) != "harbor":
        transcript = read_rollout(site, folder, name)
    elif row := next((r for r in site.rows(folder, request["job"]) if name_of(r, folder) == name), None):
        transcript = read_row(site, folder, row)
    else:
        raise NotFound(f"There is no trial {name} here.")
    one, key = transcript.rollout, transcript.rollout.key
    facts: dict[str, Node] = {"Reward": reward_badge(one.reward), "Stop": one.stop, "Turns": len(one.turns)}
    if one.verifier_reward != one.reward:
        facts["The verifier gave"] = reward_badge(one.verifier_reward)
    facts["Attempt"] = key.attempt
    facts |= {f"{each.capitalize()} time": f"{t:.1f} s" for each, t in one.timings.items() if each != "close"}
    links = [request.link("All attempts at this task", "group", task=key.task)]
    if key.group is not None:
        links.insert(0, request.link(f"Its group, {key.group}", "group", group=key.group))
    body = (
        tiles(facts),
        h("nav.actions", links),
        _faults(request, one),
        section("Transcript", conversation(request, transcript)),
        section("Grading", _grading(request, transcript), guarded(_payment, request, folder, name)),
    )
    return Page(key.task, body, "rollout", live=False)


def column(request: Request, folder: Path, row: Row, heading: str) -> Html:
    """One of several rollouts side by side."""
    name = name_of(row, folder)

    def body() -> Node:
        transcript = read_row(request.site, folder, row)
        return (
            _faults(request, transcript.rollout),
            conversation(request, transcript, brief=True),
            _grading(request, transcript, brief=True),
            guarded(_payment, request, folder, name),
        )

    link = request.link(heading, "rollout", None if folder == request.folder else folder, name=name)
    return h("article.column", h("header", link, reward_badge(row.reward), quiet(row.stop)), guarded(body))
