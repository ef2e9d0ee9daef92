"""Put a test's checks into words: what should hold, and what happens in its place on the unsolved files.

The words come only from the test's own code and from its error, so they cannot give the solution away.
"""

import ast
import re

from shellcamp.core.text import head_and_tail
from shellcamp.factory.mine.markdown import code_span, fenced
from shellcamp.factory.mine.records import PytestResult

SHOWN_CHARACTERS = 600
"""An error or a test's parameters are shown up to this length."""
_MAX_SENTENCE_CHARACTERS = 240
_RELATIONS: dict[type[ast.cmpop], str] = {
    ast.Eq: "equal",
    ast.NotEq: "differ from",
    ast.Is: "be",
    ast.IsNot: "not be",
    ast.Lt: "be less than",
    ast.LtE: "be at most",
    ast.Gt: "be greater than",
    ast.GtE: "be at least",
}
_UNITTEST_CHECKS = {
    **dict.fromkeys(("Equal", "ListEqual", "TupleEqual", "DictEqual", "SetEqual"), "({}) == ({})"),
    "NotEqual": "({}) != ({})",
    "Is": "({}) is ({})",
    "IsNot": "({}) is not ({})",
    "In": "({}) in ({})",
    "NotIn": "({}) not in ({})",
    "IsNone": "({}) is None",
    "IsNotNone": "({}) is not None",
    "True": "({})",
    "False": "not ({})",
}
"""The condition that each of unittest's methods `assertNAME` checks, with a place for each argument."""
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PYTEST_FILLER = re.compile(r"\s*(Use -v|Full diff|\?|[+-]?\s*$)")
"""The lines of pytest's message that are blank, give a hint, or only point at a difference."""
_SHORTENED = re.compile(r"\.\.\.|\[\d+ chars\]")
"""The marks that pytest and unittest leave where they cut a long value."""


def wanted(statement: ast.stmt) -> str | None:
    """Say in a sentence what a statement checks. Return None if it is no check, or is clearer as code."""
    if condition := _condition(statement):
        sentence = _should_hold(condition)
    elif expected := _expected_error(statement):
        code, error = expected
        sentence = f"{_quoted(code)} should raise {error}."
    else:
        return None
    return sentence if len(sentence) <= _MAX_SENTENCE_CHARACTERS else None


def observed(statement: ast.stmt | None, result: PytestResult) -> str:
    """Say in Markdown how a test fails. `statement` is the one at which it does, if that is known."""
    lines = [line for line in result.seen.splitlines() if not _PYTEST_FILLER.match(line)]
    error = _MEMORY_ADDRESS.sub("", head_and_tail("\n".join(lines), SHOWN_CHARACTERS))
    condition = _condition(statement) if statement else None
    expected = _expected_error(statement) if statement else None
    if expected and re.search("DID NOT RAISE| not raised", error):
        return f"{_quoted(expected[0])} raises nothing."
    is_failed_check = error.startswith(("AssertionError", "Failed"))
    if condition and is_failed_check and (sentence := _actual_value(condition, error.partition("\n")[0])):
        return sentence
    subject = "It"
    if statement and not _is_compound(statement):
        code = condition or statement
        if condition and not is_failed_check:
            code = _subject_of(condition)
        if len(ast.unparse(code)) <= _MAX_SENTENCE_CHARACTERS:
            subject = _quoted(code)
    elif result.at and not result.at.endswith(("(", "[", ",")):
        subject = code_span(result.at)
    verb = "fails with" if is_failed_check else "raises"
    if "\n" in error or not error:
        return f"{subject} {verb}:\n\n{fenced(error)}"
    return f"{subject} {verb} {code_span(error)}."


def _condition(statement: ast.stmt) -> ast.expr | None:
    """Return what an `assert`, or one of unittest's common checks, requires to be true."""
    match statement:
        case ast.Assert(test=condition):
            return condition
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("self"), method), arguments)):
            template = _UNITTEST_CHECKS.get(method.removeprefix("assert"), "")
            is_plain = not any(isinstance(argument, ast.Starred) for argument in arguments)
            if template and is_plain and len(arguments) >= template.count("{}"):
                return ast.parse(template.format(*map(ast.unparse, arguments)), mode="eval").body
    return None


def _expected_error(statement: ast.stmt) -> tuple[ast.AST, str] | None:
    """For a check that one piece of code raises an error, return that code and words for the error."""
    match statement:
        case ast.With([ast.withitem(ast.Call(function, [error, *rest], keywords), None)], [code]):
            name = ast.unparse(function).rpartition(".")[2]
            patterns = [*rest, *(keyword.value for keyword in keywords if keyword.arg == "match")]
            has_other_options = len(patterns) != len(rest) + len(keywords)
            if name not in ("raises", "assertRaises", "assertRaisesRegex"):
                return None
            if has_other_options or _is_compound(code):
                return None
            words = _quoted(error)
            if patterns:
                words += f", with a message that matches {_quoted(patterns[0])}"
            return code, words
    return None


def _should_hold(condition: ast.expr) -> str:
    match condition:
        case ast.Compare(part, [ast.In()], [whole]):
            return f"{_quoted(whole)} should contain {_quoted(part)}."
        case ast.Compare(part, [ast.NotIn()], [whole]):
            return f"{_quoted(whole)} should not contain {_quoted(part)}."
        case ast.Compare(left, [operator], [right]):
            if isinstance(operator, ast.Eq) and _is_literal(left):
                left, right = right, left
            return f"{_quoted(left)} should {_RELATIONS[type(operator)]} {_quoted(right)}."
        case ast.UnaryOp(ast.Not(), operand):
            return f"{_quoted(operand)} should be false."
    return f"{_quoted(condition)} should be true."


def _actual_value(condition: ast.expr, message: str) -> str | None:
    """Name the wrong value, if the first line of a failed check's message gives it in full."""
    evaluated = re.sub(r"^AssertionError: (assert |\w+ differ: )?", "", message)
    if _SHORTENED.search(evaluated):
        return None
    try:
        values = ast.parse(evaluated, mode="eval").body
    except (SyntaxError, ValueError):
        return None
    subject = _subject_of(condition)
    match condition, values:
        case ast.Compare(left, [_]), ast.Compare(left_value, [_], [right_value]):
            value = left_value if subject is left else right_value
        case ast.UnaryOp(ast.Not()), ast.UnaryOp(ast.Not(), operand):
            value = operand
        case ast.Call() | ast.Attribute() | ast.Name(), ast.Constant(False | None):
            value = values
        case _:
            return None
    # An assert's own message can look like a comparison, but real values hold no variables.
    if isinstance(value, ast.Name):
        return None
    return f"{_quoted(subject)} is {_quoted(value)}."


def _subject_of(condition: ast.expr) -> ast.expr:
    """Return the part of a condition that the project computes, as far as the code tells."""
    match condition:
        case ast.Compare(left, [operator], [right]):
            return right if isinstance(operator, ast.In | ast.NotIn) or _is_literal(left) else left
        case ast.UnaryOp(ast.Not(), operand):
            return operand
    return condition


def _is_literal(code: ast.expr) -> bool:
    return not any(isinstance(node, ast.Name) for node in ast.walk(code))


def _is_compound(statement: ast.stmt) -> bool:
    return "\n" in ast.unparse(statement)


def _quoted(code: ast.AST) -> str:
    return code_span(ast.unparse(code))
