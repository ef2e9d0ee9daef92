"""Small wrong edits of a function, made with LibCST so that the rest of its text stays as it is."""

import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from shellcamp.factory.mine.syntax import Function, lines_of, span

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
_OTHER = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}
_OTHER |= {cst.Divide: cst.Multiply, cst.Modulo: cst.FloorDivide, cst.Power: cst.Multiply}
_OPPOSITES = {"True": "False", "False": "True", "min": "max", "max": "min", "any": "all", "all": "any"}
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.Integer)
_REMOVABLE = (cst.Assign, cst.AugAssign, cst.Raise, cst.Break, cst.Continue, cst.Del)


@dataclass(frozen=True)
class Mutant:
    operator: str
    line: int
    text: str
    """The whole file's."""


def _expressions(node: cst.CSTNode) -> Iterator[tuple[str, Replacement]]:
    operator = getattr(node, "operator", None)
    if operator and type(operator) in _OTHER:
        spaces = {key: getattr(operator, key) for key in ("whitespace_before", "whitespace_after")}
        yield "operator", node.with_changes(operator=_OTHER[type(operator)](**spaces))
    match node:
        case cst.BinaryOperation(left=left, right=right) if all(isinstance(n, _ATOMS) for n in (left, right)):
            if not isinstance(node.operator, cst.Multiply | cst.BitAnd | cst.BitOr):
                yield "swap_operands", node.with_changes(left=right, right=left)
        case cst.BooleanOperation():
            yield (
                "drop_operand",
                node.left.with_changes(
                    lpar=[*node.lpar, *node.left.lpar], rpar=[*node.left.rpar, *node.rpar]
                ),
            )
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
        case cst.Call(args=[one, other, *rest]) if not any(
            each.keyword or each.star for each in (one, other)
        ):
            swapped = [one.with_changes(value=other.value), other.with_changes(value=one.value), *rest]
            yield "swap_arguments", node.with_changes(args=swapped)
    if isinstance(node, cst.Call) and len(node.args) > 1 and node.args[-1].keyword:
        *rest, last, dropped = node.args
        ending = last.with_changes(comma=dropped.comma, whitespace_after_arg=dropped.whitespace_after_arg)
        yield "drop_argument", node.with_changes(args=[*rest, ending])


def _statements(node: cst.CSTNode) -> Iterator[tuple[str, Replacement]]:
    match node:
        case cst.If(orelse=cst.Else() as other):
            yield (
                "swap_branches",
                node.with_changes(body=other.body, orelse=other.with_changes(body=node.body)),
            )
        case cst.If(orelse=None) | cst.For() | cst.While():
            yield "remove_block", cst.RemovalSentinel.REMOVE
        case (
            cst.Try(body=cst.IndentedBlock(body=inner), orelse=None)
            | cst.With(body=cst.IndentedBlock(body=inner))
        ):
            yield "unwrap", cst.FlattenSentinel(inner)
        case cst.SimpleStatementLine(body=[only]):
            if (
                isinstance(only, _REMOVABLE)
                or isinstance(getattr(only, "value", None), cst.Yield)
                or (isinstance(only, cst.Expr) and isinstance(only.value, cst.Call))
            ):
                yield "remove_statement", cst.RemovalSentinel.REMOVE


class _Replacer(cst.CSTTransformer):
    def __init__(self, old: cst.CSTNode, new: Replacement) -> None:
        self._old, self._new = old, new

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Replacement:  # type: ignore[override]
        return self._new if original_node is self._old else updated_node


def mutants(text: str, function: Function, covered: Collection[int], seed: int) -> Iterator[Mutant]:
    """Those on covered lines, in an order that the seed decides. Some may not compile."""
    lines, first, last = lines_of(text), function.lineno, span(function).stop - 1
    # LibCST is slow on whole files. A method needs something to be indented in.
    holder = "if 1:\n" * bool(function.col_offset)
    try:
        module = cst.parse_module(holder + "".join(lines[first - 1 : last]))
    except cst.ParserSyntaxError:
        return
    places = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    sites = []
    for node, place in places.items():
        line = place.start.line - bool(holder) + first - 1
        if line in covered and line >= function.body[0].lineno:
            sites += [(line, node, *each) for each in (*_expressions(node), *_statements(node))]
    random.Random(seed).shuffle(sites)
    for line, node, operator, new in sites:
        code = module.visit(_Replacer(node, new)).code.removeprefix(holder)
        yield Mutant(operator, line, "".join([*lines[: first - 1], code, *lines[last:]]))
