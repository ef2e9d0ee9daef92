"""How many planted defects the audit finds, and how many sound tasks it flags. See docs/audit.md."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from planted.write import write_corpus

import shellcamp
from shellcamp.cli.progress import show_progress
from shellcamp.factory.audit import command as audits
from shellcamp.factory.audit.records import AuditSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True, help="with bash, coreutils, git, python3 and pytest")
    parser.add_argument("--keep", type=Path, help="a folder in which the tasks and their evidence stay")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    recipe = shellcamp.load_recipe(None, {"sandbox.images.*": options.image})
    with tempfile.TemporaryDirectory() as temporary, show_progress() as progress:
        folder, started = (options.keep or Path(temporary)).resolve(), time.perf_counter()
        entries = write_corpus(folder)
        done = audits.audit(folder, recipe, AuditSettings(), again=True, progress=progress)
    seconds, found = time.perf_counter() - started, {task.path.name: audit for task, audit in done}
    planted, sound = ([each for each in entries if each.planted == wanted] for wanted in (True, False))
    missed = [each for each in planted if found[each.name].status != "needs_repair"]
    # A sound task that could not be audited counts against the audit too.
    flagged = [each for each in sound if found[each.name].status not in ("sound", "unproven")]
    result = {
        "planted": len(planted),
        "found": len(planted) - len(missed),
        "sound": len(sound),
        "flagged": len(flagged),
        "seconds_per_task": seconds / len(entries),
        "runs_per_task": sum(len(audit.attempts) for audit in found.values()) / len(entries),
    }
    if options.json:
        print(json.dumps(result | {"wrong": [each.name for each in missed + flagged]}))
        return
    for each in planted + flagged:
        audit = found[each.name]
        print(f"{each.name} ({each.kind or 'sound'}): {audit.status}; {'; '.join(audit.reasons)}")
    print("found {found} of {planted}, and flagged {flagged} of {sound} sound tasks".format(**result))
    print("{runs_per_task:.0f} runs and {seconds_per_task:.1f} s a task".format(**result))


if __name__ == "__main__":
    main()
