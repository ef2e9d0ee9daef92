"""Show one rollout: what the agent did, how it was graded, and what reward training gave it.

A turn is one reply of the model, with the messages that came before it. An aside is a turn that is no action,
such as a summary. The payment is the reward that RL trained on, with its bonuses and penalties. A trial of
Harbor, another framework for evaluating agents, is shown like a rollout.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from shellcamp.core.records import FINAL_ANSWER, Message, Rollout, Turn
from shellcamp.core.text import head_and_tail
from shellcamp.store.documents import read_document
from shellcamp.store.index import Row
from shellcamp.viewer.contents import split_contents
from shellcamp.viewer.malformed import malformed_turns
from shellcamp.viewer.markup import Html, Node, badge, fold, h, join, notice, quiet, section, table, tiles
from shellcamp.viewer.pages import Page, PageRequest, guarded, number, number_or_no_verdict, reward_badge
from shellcamp.viewer.reading import Transcript, arguments_of, name_of, read_rollout, read_row
from shellcamp.viewer.site import NotFound
from shellcamp.viewer.steps import link_to_step_of

MAX_CHARACTERS = 20_000
"""A longer text is cut to its head and tail, until the reader asks for all of it."""
_SYSTEM_PREVIEW_CHARACTERS = 200
_ROLES = {"system": "System", "user": "User", "assistant": "Agent", "tool": "Output"}


def rollout_page(request: PageRequest) -> Page:
    """Show the rollout or the Harbor trial that the parameter `name` names."""
    transcript = _requested_transcript(request)
    rollout = transcript.rollout
    key = rollout.key
    facts: dict[str, Node] = {
        "Reward": reward_badge(rollout.reward),
        "Stop": rollout.stop.replace("_", " "),
        "Turns": len(rollout.turns),
    }
    if rollout.verifier_reward != rollout.reward:
        facts["The verifier gave"] = reward_badge(rollout.verifier_reward)
    facts["Attempt"] = key.attempt
    for phase, seconds in rollout.timings.items():
        if phase != "close":
            facts[f"{phase.capitalize()} time"] = f"{seconds:.1f} s"
    links = [request.link("All attempts at this task", "group", task=key.task)]
    if key.group is not None:
        links.insert(0, request.link(f"Its group, {key.group}", "group", group=key.group))
        links.insert(1, guarded(link_to_step_of, request, key.group))
    payment = guarded(_payment, request, request.folder, request["name"])
    body = (
        tiles(facts),
        h("nav.actions", links),
        _notices(request, rollout),
        section("Transcript", conversation(request, transcript)),
        section("Grading", _grading(request, transcript), payment),
    )
    return Page(key.task, body, "rollout", live=False)


def _requested_transcript(request: PageRequest) -> Transcript:
    site, folder, name = request.site, request.folder, request["name"]
    if site.kind(folder) != "harbor":
        return read_rollout(site, folder, name)
    for row in site.rows(folder, request["job"]):
        if name_of(row, folder) == name:
            return read_row(site, folder, row)
    raise NotFound(f"There is no trial {name} here.")


def column(request: PageRequest, folder: Path, row: Row, heading: str) -> Html:
    """Show a rollout in brief, as one of several columns side by side.

    `row` stands for the rollout among the results in `folder`. `heading` is the text of the link to its page.
    """
    name = name_of(row, folder)

    def body() -> Node:
        transcript = read_row(request.site, folder, row)
        return (
            _notices(request, transcript.rollout),
            conversation(request, transcript, brief=True),
            _grading(request, transcript, brief=True),
            guarded(_payment, request, folder, name),
        )

    link = request.link(heading, "rollout", None if folder == request.folder else folder, name=name)
    return h("article.column", h("header", link, reward_badge(row.reward), quiet(row.stop)), guarded(body))


def text_block(request: PageRequest, text: str, style: str = "") -> Node:
    """Show preformatted text. A long one is cut, with a link to the same page with all texts whole.

    `style` is a class of style.css, such as "log".
    """
    if not text:
        return None
    if len(text) <= MAX_CHARACTERS or request["full"]:
        return h(f"pre.{style}", text)
    show_all = request.link_with(join("Show all ", len(text), " characters"), full=1)
    return h(f"pre.{style}", head_and_tail(text, MAX_CHARACTERS)), h("p", show_all)


# The conversation.


def conversation(request: PageRequest, transcript: Transcript, *, brief: bool = False) -> Node:
    """Show all turns of a rollout. With `brief`, the tools are left out and most of the prompt is folded."""
    rollout = transcript.rollout
    turns_with_calls = {call.turn for call in rollout.calls or () if call.turn is not None}
    malformed = malformed_turns(rollout, transcript.agent)
    parts: list[Node] = []
    for index, turn in enumerate(rollout.turns):
        if index > 0 and turn.parent is None:
            parts.append(h("p.branch", "The history starts anew"))
        elif index > 0 and turn.parent is not None and turn.parent != index - 1:
            parts.append(h("p.branch", f"Branches from turn {turn.parent + 1}"))
        if turn.tools and not brief:
            rows = [(h("code", tool.name), tool.description) for tool in turn.tools]
            title = join("Tools", quiet(" ", len(turn.tools)))
            parts.append(h("div.message.system", fold(title, table(("Tool", "Description"), rows))))
        # An agent that writes its commands in code blocks gets their output as a message of the user.
        follows_a_command = (
            turn.parent in turns_with_calls
            and turn.parent not in rollout.submissions
            and len(turn.messages) == 1
        )
        prompt = [
            _message(request, message, is_output=follows_a_command and message.role == "user")
            for message in turn.messages
        ]
        if brief and turn.parent is None and len(prompt) > 1:
            prompt = [h("div.message.system", fold("Earlier in the prompt", prompt[:-1])), prompt[-1]]
        badges = _turn_badges(rollout, index, turn)
        parts += (prompt, _message(request, turn.reply, *badges, fault=malformed.get(index)))
    parts += (_message(request, message) for message in transcript.after)
    nothing = h("p", quiet("No turn of a model was recorded."))
    return h("div.conversation", parts or nothing, _last_output(request, rollout))


def _last_output(request: PageRequest, rollout: Rollout) -> Node:
    """Show the output of the last command, unless a later turn was given it and so shows it already."""
    result = rollout.last_result
    if result is None:
        return None
    commands = [call for call in rollout.calls or () if call.tool != FINAL_ANSWER.name]
    if commands and any(turn.parent == commands[-1].turn for turn in rollout.turns):
        return None
    status = "timed out" if result.timed_out else f"exit {result.exit_code}"
    tone = "bad" if result.timed_out or result.exit_code else ""
    who = h("div.who", "Output of the last command", badge(status, tone))
    return h("div.message.tool", who, text_block(request, result.output) or quiet("empty"))


def _message(
    request: PageRequest, message: Message, *badges: Node, is_output: bool = False, fault: str | None = None
) -> Html:
    """Show a message with its reasoning and its calls, and with `badges` beside the speaker's name.

    With `is_output`, it is labelled as a command's output, whatever its role. `fault` says why a reply is
    malformed, if it is.
    """
    parts: list[Node] = []
    if message.reasoning:
        parts.append(fold("Reasoning", text_block(request, message.reasoning, "reasoning"), shown=True))
    parts.append(text_block(request, message.content))
    for call in message.tool_calls:
        arguments = arguments_of(call.arguments)
        is_just_code = list(arguments) in (["command"], ["code"])
        lines = [value if is_just_code else f"{name}: {value}" for name, value in arguments.items()]
        parts.append(h("div.call", h("code", call.name), text_block(request, "\n".join(lines))))
    content = join(parts) or quiet("empty")
    speaker = _ROLES["tool" if is_output else message.role]
    if message.role == "system":
        title = join(speaker, quiet(" ", message.content[:_SYSTEM_PREVIEW_CHARACTERS]))
        return h("div.message.system", fold(title, content))
    flaw = h("p.fault", h("b", "Malformed: "), fault, ".") if fault else None
    return h(f"div.message.{message.role}", h("div.who", speaker, badges), content, flaw)


def _turn_badges(rollout: Rollout, index: int, turn: Turn) -> Iterator[Node]:
    """Yield what stands beside a reply: its number, its length, and anything unusual about it."""
    caption = f"turn {index + 1}"
    if turn.tokens:
        noun = "token" if turn.tokens == 1 else "tokens"
        caption += f", {turn.tokens:,} {noun}"
    yield quiet(caption)
    if turn.aside:
        yield badge("aside")
    if turn.truncated:
        yield badge("cut short", "warn")
    for tool in sorted({call.tool for call in rollout.calls or () if call.turn == index and call.failed}):
        yield badge(f"{tool} failed", "bad")
    if index in rollout.submissions:
        yield badge("handed in")


# The outcome.


def _notices(request: PageRequest, rollout: Rollout) -> Iterator[Node]:
    """Yield a rollout's error, tampering, warnings and notes."""
    if rollout.reward is None:
        title = f"No verdict: {rollout.error_kind}" if rollout.error_kind else "No verdict"
        yield h("div.notice.warn", h("b", title), text_block(request, rollout.error or ""))
    for finding in rollout.tampering:
        yield notice(f"Tampered with the tests: {finding}", tone="bad")
    for warning in rollout.warnings:
        yield notice(warning)
    for note in rollout.notes:
        yield notice(note, tone="")
    if rollout.earlier_errors:
        errors = [text_block(request, error, "log") for error in rollout.earlier_errors]
        yield fold("Errors of earlier tries", errors)


def _grading(request: PageRequest, transcript: Transcript, *, brief: bool = False) -> Node:
    """Show the scores and the logs. With `brief`, the logs are closed, and a single score is left out."""
    scores = transcript.rollout.scores
    rows = [(score.name, number_or_no_verdict(score.value)) for score in scores]
    if brief and len(rows) == 1:
        rows = []
    # All scores of one verifier carry its log, which is shown once, under the first of their names.
    names_by_log = {score.explanation: score.name for score in reversed(scores) if score.explanation}
    logs = {}
    for log, name in reversed(names_by_log.items()):
        title = f"Verifier log: {name}" if len(names_by_log) > 1 else "Verifier log"
        logs[title] = log
    logs |= transcript.logs
    folds = []
    for title, log in logs.items():
        if log:
            rest, contents = split_contents(log)
            folds.append(fold(title, text_block(request, rest, "log"), contents, shown=not brief))
    return table(("Score", "#Value"), rows), folds


def _payment(request: PageRequest, folder: Path, name: str) -> Node:
    """Show how a rollout's training reward was made up, if the stage has stored that."""
    file = folder / "payments" / name
    if not request.site.has_file(file):
        return None
    from shellcamp.rewards.payment import Payment  # It imports the judge's client, which few runs need.

    paid = Payment.model_validate(read_document(file))
    rows: list[Sequence[Node]] = [("earned", "forfeited" if paid.forfeited else "", number(paid.earned))]
    for part_name, part in paid.parts.items():
        value = quiet("does not apply") if part.value is None else number(part.value)
        rows.append((part_name, f"weight {part.weight:g}", value))
    if paid.judgement:
        for behaviour, mark in paid.judgement.marks.items():
            score = number(mark.score) if mark.applicable else "not applicable"
            rows.append((behaviour, mark.evidence, score))
        rows.append(("judge's bonus", paid.judgement.error, number(paid.bonus, "+")))
    if paid.length_penalty:
        rows.append(("length penalty", "", number(-paid.length_penalty, "+")))
    rows.append((h("b", "total"), "", h("b", number(paid.total))))
    return table(("Paid in training", "", "#Value"), rows)
