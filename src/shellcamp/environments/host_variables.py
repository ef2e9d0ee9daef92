"""`${VAR}` in a task's env tables. The host's value is given only if the user allowed its name."""

import os
import re
from collections.abc import Collection, Mapping

from shellcamp.core.errors import InputError

_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")  # As in Harbor, only a whole value is one.


def expand(env: Mapping[str, str], allowed: Collection[str]) -> dict[str, str]:
    values = dict(env)
    for key, value in env.items():
        if hit := _TEMPLATE.fullmatch(value):
            name, default = hit.groups()
            if (found := os.environ.get(name, default) if name in allowed else default) is None:
                fix = f"set {name} on this host" if name in allowed else f"pass --allow-env {name} to give it"
                raise InputError(f"env.{key} = {value!r} asks for a variable of the host; {fix}")
            values[key] = found
    return values
