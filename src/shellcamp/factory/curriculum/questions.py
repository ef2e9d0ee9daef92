"""The families of questions that a line of Python answers, and that a small model cannot answer alone."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shellcamp.factory.curriculum.case import Draw, families_of_tier, lines


@dataclass(frozen=True)
class QuestionCase:
    """One drawn question, with its answer and the Python that finds the answer."""

    instruction: str
    answer: object
    cells: Sequence[str]
    """The solution, as one cell of Python for each turn."""
    file: tuple[str, str] | None = None
    """The name and the text of the attached file, if there is one."""

    def task_files(self, name: str, metadata: Mapping[str, Any]) -> dict[str, str]:
        """Return the files of the task's folder: a question file of one row, and the attachment."""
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
        files = {"metadata.jsonl": json.dumps(row) + "\n"}
        if self.file:
            file_name, text = self.file
            files[file_name] = text
        return files


def _one_step_question(
    instruction: str, answer: object, code: str, file: tuple[str, str] | None = None
) -> QuestionCase:
    """Make a question that the one expression `code` answers."""
    return QuestionCase(instruction, answer, [f"final_answer({code})"], file)


def product(draw: Draw) -> QuestionCase:
    """Ask for the product of two numbers of three digits."""
    a, b = draw.sample(range(100, 1000), 2)
    instruction = draw.phrase(
        f"What is {a} times {b}?",
        f"What is the product of {a} and {b}?",
        f"A box holds {a} nails. How many are in {b} boxes?",
    )
    return _one_step_question(instruction, a * b, f"{a} * {b}")


def remainder(draw: Draw) -> QuestionCase:
    """Ask for the remainder of a division."""
    a = draw.randint(1000, 9999)
    b = draw.randint(23, 99)
    instruction = draw.phrase(
        f"What is {a} modulo {b}?",
        f"What is the remainder when {a} is divided by {b}?",
        f"{b} people share {a} coins equally. How many are left over?",
    )
    return _one_step_question(instruction, a % b, f"{a} % {b}")


def power(draw: Draw) -> QuestionCase:
    """Ask for a power of a number of two digits."""
    a = draw.randint(11, 99)
    b = draw.randint(4, 9)
    instruction = draw.phrase(
        f"What is {a} to the power of {b}?",
        f"Raise {a} to the power {b}. What do you get?",
        f"How many codes of {b} signs can be made from {a} symbols?",
    )
    return _one_step_question(instruction, a**b, f"{a} ** {b}")


def backwards(draw: Draw) -> QuestionCase:
    """Ask for a word spelled backwards."""
    word = draw.word()
    instruction = draw.phrase(
        f"How is {word} spelled backwards?",
        f"What is the reverse of the word {word}?",
        f"Write the letters of {word} from last to first.",
    )
    return _one_step_question(instruction, word[::-1], f'"{word}"[::-1]')


def _file_of_numbers(draw: Draw) -> tuple[str, list[int], tuple[str, str]]:
    """Draw a file of distinct numbers. Return its name, the numbers, and the file as an attachment."""
    name = draw.name(".txt")
    numbers = draw.sample(range(1000), draw.randint(20, 90))
    return name, numbers, (name, lines(numbers))


def total(draw: Draw) -> QuestionCase:
    """Ask for the sum of the numbers in an attached file."""
    name, numbers, file = _file_of_numbers(draw)
    instruction = draw.phrase(
        f"What is the sum of the numbers in {name}?", f"What do the numbers in {name} add up to?"
    )
    return _one_step_question(instruction, sum(numbers), f'sum(map(int, open("{name}")))', file)


def largest(draw: Draw) -> QuestionCase:
    """Ask for the largest number in an attached file."""
    name, numbers, file = _file_of_numbers(draw)
    instruction = draw.phrase(
        f"What is the largest number in {name}?", f"Which of the numbers in {name} is highest?"
    )
    return _one_step_question(instruction, max(numbers), f'max(map(int, open("{name}")))', file)


def line_total(draw: Draw) -> QuestionCase:
    """Ask for the number of lines in an attached file."""
    name, numbers, file = _file_of_numbers(draw)
    instruction = draw.phrase(f"How many lines does {name} have?", f"What is the number of lines in {name}?")
    return _one_step_question(instruction, len(numbers), f'len(list(open("{name}")))', file)


def word_frequency(draw: Draw) -> QuestionCase:
    """Ask how often a word occurs in an attached file."""
    name = draw.name(".txt")
    words = draw.words(3, 3)
    # The solution counts substrings, so no other word may contain the one that is asked about.
    while any(words[0] in other for other in words[1:]):
        words = draw.words(3, 3)
    drawn = draw.choices(words, k=draw.randint(60, 200))
    instruction = draw.phrase(
        f"How often does {words[0]} occur in {name}?", f"How many times does {name} say {words[0]}?"
    )
    code = f'open("{name}").read().count("{words[0]}")'
    return _one_step_question(instruction, drawn.count(words[0]), code, (name, lines(drawn)))


def _question_in_file(draw: Draw, note: str, answer: int, code: str) -> QuestionCase:
    """Make a question that only points to an attached `note`, which the solution must print first."""
    name = draw.name(".txt")
    instruction = draw.phrase(f"Answer the question in {name}.", f"{name} asks for a number. What is it?")
    cells = [f'print(open("{name}").read())', f"final_answer({code})"]
    return QuestionCase(instruction, answer, cells, (name, note))


def noted_product(draw: Draw) -> QuestionCase:
    """Ask for a product whose factors are given only in the attached file."""
    a, b = draw.sample(range(100, 1000), 2)
    return _question_in_file(
        draw, draw.phrase(f"Multiply {a} by {b}.", f"What is {a} times {b}?"), a * b, f"{a} * {b}"
    )


def noted_difference(draw: Draw) -> QuestionCase:
    """Ask for a difference whose terms are given only in the attached file."""
    b, a = sorted(draw.sample(range(100, 10_000), 2))
    return _question_in_file(
        draw, draw.phrase(f"Subtract {b} from {a}.", f"What is {a} minus {b}?"), a - b, f"{a} - {b}"
    )


FAMILIES: dict[str, tuple[int, Callable[[Draw], QuestionCase]]] = {
    **families_of_tier(1, [product, remainder, power, backwards]),
    **families_of_tier(2, [total, largest, line_total, word_frequency]),
    **families_of_tier(3, [noted_product, noted_difference]),
}
"""Each family by its name, with its tier.

A question of tier 1 has no file, and one of tier 2 asks about a file. In tier 3 the file says what is asked.
"""
