"""Print, as JSON, the installed version of each requirement given, and of all that those need."""

from __future__ import annotations

import json
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

if __name__ == "__main__":
    versions, seen = {}, set()
    waiting = [(text, "") for text in sys.argv[1:]]
    while waiting:
        text, extra = entry = waiting.pop()
        wanted = Requirement(text)
        if entry not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": extra})):
            seen.add(entry)
            found = metadata.distribution(wanted.name)
            versions[canonicalize_name(wanted.name)] = found.version.partition("+")[0]
            waiting += [(text, extra) for text in found.requires or () for extra in ("", *wanted.extras)]
    print(json.dumps(versions))
