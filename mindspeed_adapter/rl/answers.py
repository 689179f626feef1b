"""The built-in rewards: whether a response's boxed answer equals the label."""

import re
from decimal import Decimal
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

BOX = "\\boxed{"
PLAIN_FRACTION = re.compile(r"(-?)(?:(\d+)/(\d+)|\\[dt]?frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d)))")


def deepscaler(args: Any, sample: Any) -> float:
    """`math`, on what follows the model's thinking. With no sign of its end, 0."""
    if "</think>" in sample.response:
        return _score(sample.response.rpartition("</think>")[2], sample.label)
    return _score(sample.response.partition("###Response")[2], sample.label)


def math(args: Any, sample: Any) -> float:
    return _score(sample.response, sample.label)


def last_boxed(text: str) -> str | None:
    """The content of the last box, if its braces close."""
    _, found, rest = text.rpartition(BOX)
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest) if found else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()]
    return None


def _score(text: str, label: Any) -> float:
    # LaTeX reads 1e-05 as Euler's number less 5.
    label = format(Decimal(repr(label)), "f") if isinstance(label, float) else str(label)
    answer = last_boxed(text) or ""
    answer, label = (x.strip().strip("$").lower() for x in (answer, last_boxed(label) or label))
    if not (answer and label):
        return 0.0
    fractions = [PLAIN_FRACTION.fullmatch(re.sub(r"\s", "", x)) for x in (answer, label)]
    if fractions[0] and fractions[1]:  # One that is not reduced is wrong.
        ours, theirs = ([part for part in x.groups() if part] for x in fractions if x)
        return float(ours == theirs)
    if answer == label:
        return 1.0
    # Its default rounds to six decimals, which makes all small numbers equal.
    return float(verify(_parsed(label), _parsed(answer), float_rounding=14, timeout_seconds=None))


def _parsed(latex: str) -> list:
    """Only through the LaTeX grammar: math-verify's other reader hands text to `eval`."""
    return parse(f"{BOX}{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)
