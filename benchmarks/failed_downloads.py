"""How many zeros of real Harbor trials are classed as failed downloads. See docs/audit.md."""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from shellcamp.core.files import decode
from shellcamp.core.logs import fatal_line
from shellcamp.environments.terminal.downloads import blocking_downloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path, help="a folder of Harbor jobs, such as evaluation_assets/daytona")
    parser.add_argument("--sample", type=int, default=0, help="show this many logs' ends from each class")
    options = parser.parse_args()
    files = sorted(options.jobs.rglob("verifier/test-stdout.txt"))
    zeros = [file for file in files if scored_zero(file.with_name("reward.txt"))]
    tools = {file: blocking_downloads(decode(file.read_bytes())) for file in zeros}
    classed, others = [file for file in zeros if tools[file]], [file for file in zeros if not tools[file]]
    for title, group in (("failed download", classed), ("fair zero", others)):
        for file in random.Random(0).sample(group, min(options.sample, len(group))):
            log = decode(file.read_bytes())
            last_line = log.strip().rpartition("\n")[2]
            print(f"{title}: {file.parents[1].name}\n  fatal: {fatal_line(log)}\n  last: {last_line[:200]}")
    by_tool = Counter(" and ".join(sorted(tools[file])) for file in classed)
    counts = {"logs": len(files), "zeros": len(zeros), "failed_downloads": len(classed)}
    print(json.dumps(counts | {"by_tool": dict(by_tool.most_common())}))


def scored_zero(reward: Path) -> bool:
    return reward.is_file() and decode(reward.read_bytes()).strip() in ("0", "0.0")


if __name__ == "__main__":
    main()
