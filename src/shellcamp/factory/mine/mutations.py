"""Make small wrong edits of a function. LibCST keeps the rest of its text as it is."""

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from shellcamp.factory.mine.syntax import Function, line_range, lines_of

Replacement = cst.CSTNode | cst.RemovalSentinel | cst.FlattenSentinel[cst.BaseStatement]
_PAIRS: list[tuple[type[cst.CSTNode], type[cst.CSTNode]]] = [
    (cst.Add, cst.Subtract),
    (cst.Multiply, cst.FloorDivide),
    (cst.BitAnd, cst.BitOr),
    (cst.LeftShift, cst.RightShift),
    (cst.AddAssign, cst.SubtractAssign),
    (cst.MultiplyAssign, cst.FloorDivideAssign),
    (cst.And, cst.Or),
    (cst.Equal, cst.NotEqual),
    (cst.LessThan, cst.LessThanEqual),
    (cst.GreaterThan, cst.GreaterThanEqual),
    (cst.In, cst.NotIn),
    (cst.Is, cst.IsNot),
]
"""Operators that are each replaced by the other."""
_WRONG_OPERATOR: dict[type[cst.CSTNode], type[cst.CSTNode]] = {
    **dict(_PAIRS),
    **{second: first for first, second in _PAIRS},
    cst.Divide: cst.Multiply,
    cst.Modulo: cst.FloorDivide,
    cst.Power: cst.Multiply,
}
_OPPOSITES = {"True": "False", "False": "True", "min": "max", "max": "min", "any": "all", "all": "any"}
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.Integer)
"""Operands that can change places without new parentheses."""
_REMOVABLE = (cst.Assign, cst.AugAssign, cst.Raise, cst.Break, cst.Continue, cst.Del)


@dataclass(frozen=True)
class Mutant:
    """A file with one wrong edit."""

    operator: str
    """The kind of edit, such as "swap_operands"."""
    line: int
    text: str
    """The text of the whole file after the edit."""


def _expression_edits(node: cst.CSTNode) -> Iterator[tuple[str, Replacement]]:
    """Yield each way to edit an expression, as the kind of edit and the node that takes its place."""
    operator = getattr(node, "operator", None)
    if operator and type(operator) in _WRONG_OPERATOR:
        spaces = {key: getattr(operator, key) for key in ("whitespace_before", "whitespace_after")}
        yield "operator", node.with_changes(operator=_WRONG_OPERATOR[type(operator)](**spaces))
    match node:
        case cst.BinaryOperation(left=left, right=right):
            commutes = isinstance(node.operator, cst.Multiply | cst.BitAnd | cst.BitOr)
            if isinstance(left, _ATOMS) and isinstance(right, _ATOMS) and not commutes:
                yield "swap_operands", node.with_changes(left=right, right=left)
        case cst.BooleanOperation():
            opening = [*node.lpar, *node.left.lpar]
            closing = [*node.left.rpar, *node.rpar]
            yield "drop_operand", node.left.with_changes(lpar=opening, rpar=closing)
        case cst.UnaryOperation(operator=cst.Not() | cst.Minus()) if not node.lpar:
            yield "negate", node.expression
        case cst.Integer() if node.value.isdigit():
            yield "constant", node.with_changes(value=str(int(node.value) + 1))
            if int(node.value):
                yield "constant", node.with_changes(value=str(int(node.value) - 1))
        case cst.Name() if node.value in _OPPOSITES:
            yield "constant", node.with_changes(value=_OPPOSITES[node.value])
        case cst.IfExp() if not isinstance(node.orelse, cst.IfExp | cst.Lambda):
            yield "swap_branches", node.with_changes(body=node.orelse, orelse=node.body)
        case cst.Call(args=[first, second, *rest]) if _is_positional(first) and _is_positional(second):
            swapped = [first.with_changes(value=second.value), second.with_changes(value=first.value), *rest]
            yield "swap_arguments", node.with_changes(args=swapped)
    if isinstance(node, cst.Call) and len(node.args) > 1 and node.args[-1].keyword:
        *rest, last, dropped = node.args
        ending = last.with_changes(comma=dropped.comma, whitespace_after_arg=dropped.whitespace_after_arg)
        yield "drop_argument", node.with_changes(args=[*rest, ending])


def _is_positional(argument: cst.Arg) -> bool:
    return not (argument.keyword or argument.star)


def _statement_edits(node: cst.CSTNode) -> Iterator[tuple[str, Replacement]]:
    """Yield each way to edit a statement, as the kind of edit and what takes its place."""
    match node:
        case cst.If(orelse=cst.Else() as other):
            swapped = node.with_changes(body=other.body, orelse=other.with_changes(body=node.body))
            yield "swap_branches", swapped
        case cst.If(orelse=None) | cst.For() | cst.While():
            yield "remove_block", cst.RemovalSentinel.REMOVE
        case (
            cst.Try(body=cst.IndentedBlock(body=inner), orelse=None)
            | cst.With(body=cst.IndentedBlock(body=inner))
        ):
            yield "unwrap", cst.FlattenSentinel(inner)
        case cst.SimpleStatementLine(body=[statement]):
            is_yield = isinstance(getattr(statement, "value", None), cst.Yield)
            is_call = isinstance(statement, cst.Expr) and isinstance(statement.value, cst.Call)
            if isinstance(statement, _REMOVABLE) or is_yield or is_call:
                yield "remove_statement", cst.RemovalSentinel.REMOVE


class _Replacer(cst.CSTTransformer):
    """A `CSTTransformer` that replaces one node."""

    def __init__(self, old: cst.CSTNode, new: Replacement) -> None:
        self._old = old
        self._new = new

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Replacement:  # type: ignore[override]
        return self._new if original_node is self._old else updated_node


def mutants(text: str, function: Function, covered: Collection[int], seed: int) -> Iterator[Mutant]:
    """Yield copies of the file `text` with one wrong edit each in `function`, in a seeded order.

    Edits go only on the lines whose numbers are in `covered`. Some of the results may not compile.
    """
    lines = lines_of(text)
    first = function.lineno
    last = line_range(function).stop - 1
    # LibCST is slow on whole files, so only the function is parsed. If it is indented, it needs a block.
    prefix = "if 1:\n" if function.col_offset else ""
    try:
        module = cst.parse_module(prefix + "".join(lines[first - 1 : last]))
    except cst.ParserSyntaxError:
        return
    line_offset = first - 1 - prefix.count("\n")
    positions = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    edits = []
    for node, position in positions.items():
        line = position.start.line + line_offset
        if line in covered and line >= function.body[0].lineno:
            for operator, replacement in [*_expression_edits(node), *_statement_edits(node)]:
                edits.append((line, node, operator, replacement))
    random.Random(seed).shuffle(edits)
    for line, node, operator, replacement in edits:
        code = module.visit(_Replacer(node, replacement)).code.removeprefix(prefix)
        yield Mutant(operator, line, "".join([*lines[: first - 1], code, *lines[last:]]))
