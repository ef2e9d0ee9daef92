"""Questions that a line of Python answers, and that a small model cannot answer without it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shellcamp.factory.curriculum.case import Draw, lines


@dataclass(frozen=True)
class QuestionCase:
    instruction: str
    answer: object
    cells: Sequence[str]
    file: tuple[str, str] | None = None
    """The attachment's name and text."""

    def layout(self, name: str, metadata: Mapping[str, Any]) -> dict[str, str]:
        row = {
            "task_id": name,
            "Question": self.instruction,
            "Level": metadata["tier"],
            "Final answer": str(self.answer),
            "file_name": self.file[0] if self.file else "",
            "solution": list(self.cells),
            **metadata,
            "turns": len(self.cells),
        }
        return {"metadata.jsonl": json.dumps(row) + "\n"} | dict([self.file] if self.file else [])


def _answered(
    instruction: str, answer: object, code: str, file: tuple[str, str] | None = None
) -> QuestionCase:
    return QuestionCase(instruction, answer, [f"final_answer({code})"], file)


def product(draw: Draw) -> QuestionCase:
    a, b = draw.sample(range(100, 1000), 2)
    text = draw.phrase(
        f"What is {a} times {b}?",
        f"What is the product of {a} and {b}?",
        f"A box holds {a} nails. How many are in {b} boxes?",
    )
    return _answered(text, a * b, f"{a} * {b}")


def remainder(draw: Draw) -> QuestionCase:
    a, b = draw.randint(1000, 9999), draw.randint(23, 99)
    text = draw.phrase(
        f"What is {a} modulo {b}?",
        f"What is the remainder when {a} is divided by {b}?",
        f"{b} people share {a} coins equally. How many are left over?",
    )
    return _answered(text, a % b, f"{a} % {b}")


def power(draw: Draw) -> QuestionCase:
    a, b = draw.randint(11, 99), draw.randint(4, 9)
    text = draw.phrase(
        f"What is {a} to the power of {b}?",
        f"Raise {a} to the power {b}. What do you get?",
        f"How many codes of {b} signs can be made from {a} symbols?",
    )
    return _answered(text, a**b, f"{a} ** {b}")


def backwards(draw: Draw) -> QuestionCase:
    word = draw.word()
    text = draw.phrase(
        f"How is {word} spelled backwards?",
        f"What is the reverse of the word {word}?",
        f"Write the letters of {word} from last to first.",
    )
    return _answered(text, word[::-1], f'"{word}"[::-1]')


def _numbers(draw: Draw) -> tuple[str, list[int], tuple[str, str]]:
    name, numbers = draw.name(".txt"), draw.sample(range(1000), draw.randint(20, 90))
    return name, numbers, (name, lines(numbers))


def total(draw: Draw) -> QuestionCase:
    name, numbers, file = _numbers(draw)
    text = draw.phrase(
        f"What is the sum of the numbers in {name}?", f"What do the numbers in {name} add up to?"
    )
    return _answered(text, sum(numbers), f'sum(map(int, open("{name}")))', file)


def largest(draw: Draw) -> QuestionCase:
    name, numbers, file = _numbers(draw)
    text = draw.phrase(
        f"What is the largest number in {name}?", f"Which of the numbers in {name} is highest?"
    )
    return _answered(text, max(numbers), f'max(map(int, open("{name}")))', file)


def line_total(draw: Draw) -> QuestionCase:
    name, numbers, file = _numbers(draw)
    text = draw.phrase(f"How many lines does {name} have?", f"What is the number of lines in {name}?")
    return _answered(text, len(numbers), f'len(list(open("{name}")))', file)


def word_frequency(draw: Draw) -> QuestionCase:
    name, words = draw.name(".txt"), draw.words(3, 3)
    while any(words[0] in other for other in words[1:]):
        words = draw.words(3, 3)
    drawn = draw.choices(words, k=draw.randint(60, 200))
    text = draw.phrase(
        f"How often does {words[0]} occur in {name}?", f"How many times does {name} say {words[0]}?"
    )
    code = f'open("{name}").read().count("{words[0]}")'
    return _answered(text, drawn.count(words[0]), code, (name, lines(drawn)))


def _noted(draw: Draw, note: str, answer: int, code: str) -> QuestionCase:
    name = draw.name(".txt")
    text = draw.phrase(f"Answer the question in {name}.", f"{name} asks for a number. What is it?")
    cells = [f'print(open("{name}").read())', f"final_answer({code})"]
    return QuestionCase(text, answer, cells, (name, note))


def noted_product(draw: Draw) -> QuestionCase:
    a, b = draw.sample(range(100, 1000), 2)
    return _noted(draw, draw.phrase(f"Multiply {a} by {b}.", f"What is {a} times {b}?"), a * b, f"{a} * {b}")


def noted_difference(draw: Draw) -> QuestionCase:
    b, a = sorted(draw.sample(range(100, 10_000), 2))
    return _noted(
        draw, draw.phrase(f"Subtract {b} from {a}.", f"What is {a} minus {b}?"), a - b, f"{a} - {b}"
    )


_LEVELS = (
    (product, remainder, power, backwards),
    (total, largest, line_total, word_frequency),
    (noted_product, noted_difference),
)
FAMILIES: dict[str, tuple[int, Callable[[Draw], QuestionCase]]] = {
    family.__name__.replace("_", "-"): (level, family)
    for level, families in enumerate(_LEVELS, 1)
    for family in families
}
"""Level 1 has no file, and level 2 asks about one. In level 3 the file says what is asked."""
