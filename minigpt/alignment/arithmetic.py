"""A calculator for untrusted input: the expression is parsed, never executed, and every number is bounded."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from typing import Any

from minigpt.errors import MiniGPTError

MAX_EXPRESSION_LENGTH = 200
MAX_DIGITS = 100
MAX_EXPONENT = 400
SIGNIFICANT_DIGITS = 12  # of a result that is not an integer
OPERATOR_ALIASES = str.maketrans({"×": "*", "x": "*", "÷": "/", "−": "-", "^": "**"})
NUMBER = re.compile(r"[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])(?:\.[0-9]*)?|[0-9]+\.?[0-9]*|\.[0-9]+")


def calculator(expression: str) -> str:
    """Evaluate `expression` (+ - * / // % ** and parentheses) in exact rational arithmetic: 0.1 + 0.2 is 0.3."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise MiniGPTError(f"expression must have at most {MAX_EXPRESSION_LENGTH} characters, not {len(expression)}")
    text = " ".join(expression.translate(OPERATOR_ALIASES).split())
    if not re.fullmatch(r"[-+*/%()0-9., ]+", text):
        raise MiniGPTError(f"expression must contain only numbers, parentheses and + - * / % ^, not {expression!r:.40}")
    # Quote each number, or Python would parse 0.1 as a float.
    quoted = NUMBER.sub(lambda number: f"('{number[0].replace(',', '')}')", text)
    try:
        value = _evaluate_node(ast.parse(quoted, mode="eval").body)
    except SyntaxError:
        raise MiniGPTError(f"expression {expression!r:.40} has invalid syntax") from None
    except ZeroDivisionError:
        raise MiniGPTError("division by zero") from None
    if value.denominator == 1:
        return str(value)
    return f"{Context(SIGNIFICANT_DIGITS).divide(value.numerator, value.denominator):f}"


def _evaluate_node(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(str(number)):
            value = Fraction(number)
        case ast.UnaryOp(operation, operand):
            value = -_evaluate_node(operand) if isinstance(operation, ast.USub) else _evaluate_node(operand)
        case ast.BinOp(left, operation, right):
            value = Fraction(OPERATORS[type(operation)](_evaluate_node(left), _evaluate_node(right)))
        case _:
            raise SyntaxError
    if max(abs(value.numerator), value.denominator) >= 10**MAX_DIGITS:
        raise MiniGPTError(f"a number exceeds the limit of {MAX_DIGITS} digits")
    return value


def _compute_power(base: Fraction, exponent: Fraction) -> Fraction:
    """Return `base` ** `exponent`. `exponent` is validated first, because a large value could exhaust memory."""
    if exponent.denominator != 1 or abs(exponent) > MAX_EXPONENT:
        raise MiniGPTError(f"exponent must be an integer from -{MAX_EXPONENT} to {MAX_EXPONENT}, not {exponent}")
    return base**exponent.numerator


OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_power,
}
