"""A rollout's commands as one script."""

import re
from collections.abc import Iterator
from shlex import quote

from shellcamp.agents.bash import split_submit
from shellcamp.agents.shell import actions_in
from shellcamp.core.records import Rollout, path_to
from shellcamp.core.shell_syntax import parse_bash
from shellcamp.environments.terminal.kind import TURN_MARK
from shellcamp.factory.probes import Probe

_KILLED = re.compile(r"^\[killed after \S+ s\]\s*(\[new shell.*\]|\(exit_code=\d+\))?\Z", re.M)
_ENDS_SHELL = re.compile(rb"(exit|exec|logout)\b|set\s.*(-\w*[eu]|errexit|nounset)", re.S)
_LEAST_SECONDS = 60
_STATE = "/tmp/.shell-state"
_SAVE = f'{{ declare -px; printf "cd -- %q" "$PWD"; }} > {_STATE}'


def commands_of(rollout: Rollout, submit: str) -> Iterator[str]:
    """Those of the bash and tmax agents, without any that was killed at its time limit."""
    turns = rollout.turns
    for index, turn in enumerate(turns):
        native = bool(turns[path_to(turns, index)[0]].tools)
        seen = next((each.messages for each in turns[index + 1 :] if each.parent == index), ())
        for place, (_, command) in enumerate(actions_in(turn.reply, native=native)):
            if command is None or (place < len(seen) and _KILLED.search(seen[place].content)):
                continue
            text, submits = split_submit(command, submit)
            if text.strip() and "\0" not in text:
                yield text
            if submits:
                break


def _contained(command: str) -> str:
    """The live shell outlives a syntax error or an `exit`, and a script would not."""
    # The added line shows whether the command would swallow the next, as an open here-document does.
    root = parse_bash(f"{command}\n:\n".encode())
    risky, nodes = root.has_error or root.children[-1].text != b":", [root]
    while nodes and not risky:
        node = nodes.pop()
        risky = node.type == "command" and bool(_ENDS_SHELL.match(node.text or b""))
        nodes += node.children
    if not risky:
        return command.strip("\n")
    if not re.search(r"\b(cd|pushd|export|source|activate)\b", command):
        return f"(eval {quote(command)})"
    # As in the live shell, the directory and the exports last if the command gets to its end.
    return f"(: > {_STATE}; eval {quote(command)}; {_SAVE})\nsource {_STATE}"


def replay_of(rollout: Rollout, submit: str) -> Probe:
    """Its script is empty if the agent ran nothing. Otherwise it can serve as a solve.sh."""
    turns = "".join(f"{TURN_MARK}\n{_contained(command)}\n" for command in commands_of(rollout, submit))
    return Probe(kind="replay", title="the rollout's commands", script=turns and f"#!/bin/bash\n{turns}")


def replay_seconds(rollout: Rollout) -> float:
    """The rollout's time includes the model's. A last command that was killed in it would hang here."""
    return max(_LEAST_SECONDS, 2 * rollout.timings.get("agent", 0))
