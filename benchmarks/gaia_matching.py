"""Does answer matching agree with GAIA's scorer on generated cases? See docs/task-kinds.md."""

import argparse
import json
import random
import runpy
import sys
import warnings
from collections import Counter
from pathlib import Path

from shellcamp.environments.question.gaia_matching import is_close, matches

WORDS = (
    *("sea gull", "St. Louis", "possible", "balloon", "O'Neil", "x-ray", "a", "Rd5", "C++", "the end"),
    *("Straße", "İzmir", "ΟΔΟΣ", "東京", "café", "“why”", "3 cats", "1/2", "10:30", "true", "", "?", "-"),
)
NUMBERS = (
    *("0", "-0", "7", "42", "007", "42.0", "-3.5", ".5", "5.", "1e3", "1E-2", "1000", "+8", "1_000"),
    *("1234567.89", "9007199254740993", "0x10", "٤٢", "1e999", "inf", "-Infinity", "nan"),
)
MARKS = (*" \t\n\x1c\xa0\u2003\u200b", *".,;!$%'-_€。", ", ", "0", "s", "im", " km", "The answer is ")


def draw_truth(rng: random.Random) -> str:
    items = [rng.choice(rng.choice((WORDS, NUMBERS))) for _ in range(rng.choice((1, 1, 1, 2, 3)))]
    return rng.choice((",", ", ", ";", "; ")).join(items)


def altered(text: str, rng: random.Random) -> str:
    at, mark = rng.randint(0, len(text)), rng.choice(MARKS)
    return rng.choice(
        (
            *(text.upper(), text.lower(), text.swapcase(), text.replace(" ", ""), text.replace(",", ";")),
            *(mark + text, text + mark, text[:at] + mark + text[at:], text[:at] + text[at + 1 :]),
            *(text * 2, text[:at], "".join(dict.fromkeys(text)), ",".join(text.split(",")[::-1])),
            *(f"${text}", f"{text}%", f"{text}.0", draw_truth(rng)),
        )
    )


def draw(rng: random.Random) -> tuple[str, str]:
    """An answer and the true one. Most lie near the border between right and wrong."""
    answer = truth = draw_truth(rng)
    for _ in range(rng.randint(1, 3)):
        answer = altered(answer, rng)
    return answer, altered(truth, rng) if rng.random() < 0.1 else truth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scorer", type=Path, help="gaia_scorer.py of Atropos, which is run as Python")
    parser.add_argument("--cases", type=int, default=50_000, help="all different")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--record", type=Path, help="write the cases here, with the scorer's verdicts")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not options.scorer.is_file():
        parser.error(f"{options.scorer}: no such file")
    warnings.simplefilter("ignore")  # It warns of each list of another length.
    peer, rng, verdicts = runpy.run_path(str(options.scorer)), random.Random(options.seed), {}
    while len(verdicts) < options.cases:
        case = draw(rng)
        right = peer["question_scorer"](*case)
        verdicts[case] = right, peer["check_close_call"](*case, right)
    differ = [case for case, theirs in verdicts.items() if (matches(*case), is_close(*case)) != theirs]
    if options.record:
        options.record.write_text("".join(json.dumps([*c, *v]) + "\n" for c, v in verdicts.items()))
    kinds = Counter("right" if right else "close" if close else "wrong" for right, close in verdicts.values())
    result = {"cases": len(verdicts), "agree": len(verdicts) - len(differ), **kinds, "differ": differ[:20]}
    print(json.dumps(result) if options.json else "\n".join(f"{k}: {v}" for k, v in result.items()))
    sys.exit(bool(differ))


if __name__ == "__main__":
    main()
