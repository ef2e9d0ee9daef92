"""The browser agent, which shows the model a web page as a short list, and takes one action from each reply.

It works on BrowserGym, a set of browser tasks that an OpenEnv server offers. The server describes a page by
its accessibility tree, which is an indented list of the page's elements with their ids.
"""

import ast
import re
import warnings

from shellcamp.agents.spec import LOOP_KEYS, AgentSpec, turns_without_calls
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
# The example is a pair of messages, since a small model does not follow one inside the system prompt.
_EXAMPLE = (
    Message(role="user", content="link 'Home': click('41')\nlink 'Help': click('35')\nOpen the help."),
    Message(role="assistant", content="click('35')"),
)

_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
_ID = r""" *['"]?([A-Za-z0-9]+)['"]? *"""
_ACTION = re.compile(
    rf"\b(click|dblclick|hover|focus|clear)\({_ID}\)|\b(fill|select_option)\({_ID}, *({_QUOTED}) *\)"
)
"""An action on an element's id, or one on an id and a text."""
_NODE = re.compile(rf"(?:\t*\[(\w+)\] |\t+|(?=RootWebArea))([\w-]+)(?: ({_QUOTED}))?((?: value=|, ).*)?")
"""A line of the tree: an element's id, its role, its quoted name, and its further properties."""
_STATE = re.compile(rf" value={_QUOTED}|, (?:checked='true'|(?:selected|expanded|disabled)=True)")
"""The properties that show an element's state, which are all that the model is shown."""
_REPEATS = ("RootWebArea", "InlineTextBox")
"""The roles whose text also stands elsewhere."""
_LAYOUT = ("LabelText", "MenuListPopup", "dialog", "list", "paragraph", "tablist", "tabpanel")
"""The roles that only group other elements."""


class BrowserAgent:
    """An `Agent` for a BrowserGym server. It is made for small models, with short pages and few actions."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def run(self, environment: Environment, model: Model) -> str:
        _check_browsergym(environment)
        settings = self._settings
        system = _SYSTEM if settings.system is None else settings.system
        messages = [Message(role="system", content=system)] if system else []
        messages += [*_EXAMPLE, Message(role="user", content=shorten(environment.instruction))]
        format_errors = 0
        while format_errors < settings.max_format_errors:
            reply = await model.reply(messages, ())
            if action := read_action(reply.content):
                result = await environment.call(
                    STEP, {"action_str": action}, timeout=settings.command_timeout
                )
                if result.finished:
                    return "submitted"
                page = result.model_copy(update={"output": shorten(result.output)})
                text = observation(page, settings)
                format_errors = 0
            else:
                text = _FORMAT
                format_errors += 1
            messages += [reply, Message(role="user", content=text)]
        return "format_errors"


BROWSER = AgentSpec(BrowserAgent, LOOP_KEYS, needs="browser", unread_turns=turns_without_calls)


def _check_browsergym(environment: Environment) -> None:
    """Refuse a server that is not BrowserGym, where each action would fail and the task would score 0."""
    for tool in environment.tools:
        if tool.name == STEP and "action_str" in tool.parameters.get("properties", ()):
            return
    raise InputError(
        "the agent 'browser' needs a BrowserGym server, and this one takes no action_str; "
        "correct the URL, or use --agent tools"
    )


def shorten(text: str) -> str:
    """Rewrite an accessibility tree as a line for each text, and for each element with its click action.

    Lines that are no part of a tree stay as they are.
    """
    lines = []
    shown_above = ""
    for line in text.strip("\n").split("\n"):
        node = _NODE.fullmatch(line)
        if not node:
            lines.append(line)
            continue
        element_id, role, quoted_name, properties = node.groups("")
        if role in _REPEATS or role in _LAYOUT:
            continue
        name = quoted_name[1:-1]
        if element_id:
            state = "".join(_STATE.findall(properties))
            label = f"{role} {quoted_name}" if name else role
            lines.append(f"{label}{state}: click('{element_id}')")
            shown_above = quoted_name + state
        elif name and quoted_name not in shown_above:
            lines.append(name)
    return "\n".join(lines)


def read_action(reply: str) -> str | None:
    """Return the reply's first action, written anew, or None if it has none.

    BrowserGym runs every call that it finds in a text, on its server, and may know calls that open a URL or
    upload a file. So nothing else of a reply is sent.
    """
    found = _ACTION.search(reply)
    if not found:
        return None
    action, element_id, text_action, field_id, quoted_text = found.groups()
    if action:
        return f"{action}('{element_id}')"
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape, and keeps it.
            text = ast.literal_eval(quoted_text)
    except (SyntaxError, ValueError):
        return None
    return f"{text_action}('{field_id}', {text!r})"
