"""Parses row filters, such as `source == cohen and (label == covid or age >= 60)`, without executing them."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.typing import Floats
from fastcxr.exceptions import ParameterError
from fastcxr.tables.dates import parse_year_first_date
from fastcxr.tables.units import parse_quantity
from fastcxr.tables.values import parse_decimal

Mask = NDArray[np.bool_]

_TOKEN = re.compile(r"""\s*("[^"]*"|'[^']*'|`[^`]*`|==|!=|<=|>=|&&|\|\||[=<>()\[\],&|]|[^\s=!<>()\[\],&|"'`]+)""")
_SYNONYMS = {"=": "==", "&": "and", "&&": "and", "|": "or", "||": "or", "[": "(", "]": ")"}
COMPARISON_OPERATORS: dict[str, Callable[[Floats, float], Mask]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_RESERVED = {"and", "or", "not", "in", "contains", "(", ")", ",", "==", "!=", "", *COMPARISON_OPERATORS}


@dataclass(frozen=True)
class Condition:
    """A comparison of one column with values."""

    name: str
    operator: str  # "in", "@" for in a file, "contains", or a key of ORDERINGS
    values: list[str]
    span: tuple[int, int]  # the offsets of the values in the filter's text

    def evaluate(self, evaluate_condition: Callable[[Condition], Mask]) -> Mask:
        return evaluate_condition(self)


@dataclass(frozen=True)
class Negation:
    operand: Expression

    def evaluate(self, evaluate_condition: Callable[[Condition], Mask]) -> Mask:
        return ~self.operand.evaluate(evaluate_condition)


@dataclass(frozen=True)
class Combination:
    operator: np.ufunc  # logical_and or logical_or
    operands: tuple[Expression, ...]

    def evaluate(self, evaluate_condition: Callable[[Condition], Mask]) -> Mask:
        return self.operator.reduce([operand.evaluate(evaluate_condition) for operand in self.operands])


Expression = Condition | Negation | Combination


def parse_filter(text: str) -> Expression:
    return _Parser(text).root


def list_conditions(text: str) -> list[Condition]:
    """Return the conditions of a filter, from left to right."""
    return _Parser(text).conditions


def parse_date_operand(text: str, is_date_column: bool = False) -> str | None:
    """Return `text` as `20200331`, or None if it is not a date. Eight digits are a date only if `is_date_column`."""
    date = parse_year_first_date(text) if len(text) in (8, 10) else None
    if date is None or (parse_decimal(text) is not None and not is_date_column):
        return None
    return f"{date:%Y%m%d}"


class _Parser:
    """Parses a filter into the syntax tree `root`, and lists its `conditions` in order."""

    def __init__(self, expression: str) -> None:
        self.expression = expression
        self.tokens: list[re.Match[str]] = []
        self.conditions: list[Condition] = []
        self.end_offset = 0  # the end offset of the last consumed token
        offset = 0
        while match := _TOKEN.match(expression, offset):
            self.tokens.append(match)
            offset = match.end()
        if remainder := expression[offset:].strip():
            self.raise_syntax_error("a closing quotation mark or a valid operator", remainder)
        try:
            self.root = self.parse_disjunction()
        except RecursionError:
            raise ParameterError("The filter's nesting exceeds the recursion limit. Remove some parentheses.") from None
        if self.tokens:
            self.raise_syntax_error("'and' or 'or'")

    def parse_disjunction(self) -> Expression:
        operands = [self.parse_conjunction()]
        while self.accept_token("or"):
            operands.append(self.parse_conjunction())
        return Combination(np.logical_or, tuple(operands))

    def parse_conjunction(self) -> Expression:
        operands = [self.parse_condition()]
        while self.accept_token("and"):
            operands.append(self.parse_condition())
        return Combination(np.logical_and, tuple(operands))

    def parse_condition(self) -> Expression:
        if self.accept_token("not"):
            return Negation(self.parse_condition())
        if self.accept_token("("):
            node = self.parse_disjunction()
            self.expect_token(")")
            return node
        name = self.parse_text("a column name")
        if self.accept_token("=="):
            return self.parse_operands(name, "in")
        if self.accept_token("!="):
            return Negation(self.parse_operands(name, "in"))
        if self.peek_token() in COMPARISON_OPERATORS:
            ordering = self.consume_token()
            start = self.tokens[0].start(1) if self.tokens else self.end_offset
            expected = "a number, or a date such as 2020-03-31,"
            bound = self.parse_text(expected)
            quantity = parse_quantity(bound, "years") or parse_quantity(bound)
            if not parse_date_operand(bound) and (quantity is None or np.isnan(quantity.number)):
                self.raise_syntax_error(expected, bound or "''")
            return self.add_condition(name, ordering, [bound], start)
        return Negation(self.parse_membership(name)) if self.accept_token("not") else self.parse_membership(name)

    def parse_membership(self, name: str) -> Expression:
        if self.accept_token("contains"):
            return self.parse_operands(name, "contains")
        if not self.accept_token("in"):
            self.raise_syntax_error("one of ==, !=, <, <=, >, >=, in, contains")
        if self.peek_token().startswith("@"):
            start = self.tokens[0].start(1)
            path = self.parse_text("a file") if self.accept_token("@") else self.parse_text("a file")[1:]
            return self.add_condition(name, "@", [path], start)
        self.expect_token("(")
        node = self.parse_operands(name, "in", allow_multiple=True)
        self.expect_token(")")
        return node

    def parse_operands(self, name: str, operator: str, allow_multiple: bool = False) -> Expression:
        start = self.tokens[0].start(1) if self.tokens else self.end_offset
        values = [self.parse_text("a value")]
        while allow_multiple and self.accept_token(","):
            values.append(self.parse_text("a value"))
        return self.add_condition(name, operator, values, start)

    def add_condition(self, name: str, operator: str, values: list[str], start: int) -> Expression:
        self.conditions.append(Condition(name, operator, values, (start, self.end_offset)))
        return self.conditions[-1]

    def peek_token(self) -> str:
        token = self.tokens[0][1].casefold() if self.tokens else ""
        return _SYNONYMS.get(token, token)

    def consume_token(self) -> str:
        token = self.tokens.pop(0)
        self.end_offset = token.end()
        return token[1]

    def accept_token(self, expected_token: str) -> bool:
        return self.peek_token() == expected_token and bool(self.consume_token())

    def expect_token(self, expected_token: str) -> None:
        if not self.accept_token(expected_token):
            self.raise_syntax_error(repr(expected_token))

    def parse_text(self, expected: str) -> str:
        """Consume and return a quoted string, or a sequence of unquoted words."""
        if self.peek_token() in _RESERVED:
            self.raise_syntax_error(expected)
        if self.peek_token()[0] in "\"'`":
            return self.consume_token()[1:-1]
        words = []
        while self.peek_token() not in _RESERVED and self.peek_token()[0] not in "\"'`":
            words.append(self.consume_token())
        return " ".join(words)

    def raise_syntax_error(self, expected: str, token: str = "") -> NoReturn:
        actual = repr(token or self.tokens[0][1]) if token or self.tokens else "the end of the filter"
        raise ParameterError(
            f"Invalid filter {self.expression!r}: expected {expected} but found {actual}. Quote a name or value that "
            "contains parentheses or operators. Example of a valid filter: "
            "source == cohen and label in (covid, 'no finding')"
        )
