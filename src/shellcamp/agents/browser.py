"""The browser agent: BrowserGym's accessibility tree as a short list, and one action in each reply."""

import ast
import re
import warnings

from shellcamp.agents.spec import LOOP_KEYS, AgentSpec
from shellcamp.agents.tools import observation
from shellcamp.core.errors import InputError
from shellcamp.core.openenv import STEP
from shellcamp.core.protocols import Environment, Model
from shellcamp.core.records import Message
from shellcamp.recipe import AgentSettings

_SYSTEM = (
    "Do the task on the web page. Reply with one action: click('ID'), fill('ID', 'text'), "
    "select_option('ID', 'text'), or dblclick, hover, focus or clear with an ID."
)
_FORMAT = "Format error. Reply with one action, such as click('12') or fill('12', 'text')."
# A small model follows an exchange, but not an example inside the system prompt.
_EXAMPLE = (
    Message(role="user", content="link 'Home': click('41')\nlink 'Help': click('35')\nOpen the help."),
    Message(role="assistant", content="click('35')"),
)

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_ID = r""" *['"]?([A-Za-z0-9]+)['"]? *"""
_ACTION = re.compile(
    rf"\b(click|dblclick|hover|focus|clear)\({_ID}\)|\b(fill|select_option)\({_ID}, *({_QUOTED}) *\)"
)
_NODE = re.compile(rf"(?:\t*\[(\w+)\] |\t+|(?=RootWebArea))([\w-]+)(?: ({_QUOTED}))?((?: value=|, ).*)?")
_STATE = re.compile(rf" value={_QUOTED}|, (?:checked='true'|(?:selected|expanded|disabled)=True)")
_REPEATS = ("RootWebArea", "InlineTextBox")
_LAYOUT = ("LabelText", "MenuListPopup", "dialog", "list", "paragraph", "tablist", "tabpanel")


class BrowserAgent:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def run(self, environment: Environment, model: Model) -> str:
        step = next((tool.parameters for tool in environment.tools if tool.name == STEP), {})
        if "action_str" not in step.get("properties", ()):  # Or each action would fail, and score 0.
            raise InputError(
                "the agent 'browser' needs a BrowserGym server, and this one takes no action_str; "
                "correct the URL, or use --agent tools"
            )
        settings, slips = self._settings, 0
        system = _SYSTEM if settings.system is None else settings.system
        messages = [Message(role="system", content=system)] if system else []
        messages += [*_EXAMPLE, Message(role="user", content=shorten(environment.instruction))]
        while slips < settings.max_format_errors:
            messages.append(reply := await model.reply(messages, ()))
            if action := read_action(reply.content):
                result = await environment.call(
                    STEP, {"action_str": action}, timeout=settings.command_timeout
                )
                if result.finished:
                    return "submitted"
                page = result.model_copy(update={"output": shorten(result.output)})
                text, slips = observation(page, settings), 0
            else:
                text, slips = _FORMAT, slips + 1
            messages.append(Message(role="user", content=text))
        return "format_errors"


BROWSER = AgentSpec(BrowserAgent, LOOP_KEYS, needs="browser")


def shorten(text: str) -> str:
    """A line for each text of the tree, and for each element, with the action that clicks it.

    Lines that are no part of a tree stay as they are.
    """
    lines, name_above = [], ""
    for line in text.strip("\n").split("\n"):
        if not (node := _NODE.fullmatch(line)):
            lines.append(line)
            continue
        bid, role, name, rest = node.groups("")
        if role in _REPEATS or role in _LAYOUT:
            continue
        state = "".join(_STATE.findall(rest))
        if bid:
            label = f"{role} {name}" if name[1:-1] else role
            lines.append(f"{label}{state}: click('{bid}')")
            name_above = name + state
        elif name[1:-1] and name not in name_above:
            lines.append(name[1:-1])
    return "\n".join(lines)


def read_action(reply: str) -> str | None:
    """The reply's first action, written anew.

    BrowserGym runs every call that it finds in a text, on its server, and may know calls that open a URL or
    upload a file. So nothing else of a reply is sent.
    """
    if not (found := _ACTION.search(reply)):
        return None
    if found[1]:
        return f"{found[1]}('{found[2]}')"
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it.
            text = ast.literal_eval(found[5])
    except (SyntaxError, ValueError):
        return None
    return f"{found[3]}('{found[4]}', {text!r})"
