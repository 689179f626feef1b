"""The built-in rewards, each named as in `--rm-type`."""

import re
import secrets
import string
from collections import Counter
from decimal import Decimal
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

BOX = "\\boxed{"
PLAIN_FRACTION = re.compile(r"(-?)(?:(\d+)/(\d+)|\\[dt]?frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d)))")

STATED = re.compile(
    r"(?:(?i:answer|option|choice)\W*(?:is\W+)?|\\boxed\W+)([A-Z])\b"
    r"|\b([A-Z])\W* is (?:the )?correct"
)


def deepscaler(args: Any, sample: Any) -> float:
    """`math`, on what follows the model's thinking. With no sign of its end, 0."""
    if "</think>" in sample.response:
        return float(is_correct(sample.response.rpartition("</think>")[2], sample.label))
    return float(is_correct(sample.response.partition("###Response")[2], sample.label))


def math(args: Any, sample: Any) -> float:
    return float(is_correct(sample.response, sample.label))


def dapo(args: Any, sample: Any) -> dict[str, Any]:
    return dapo_score(sample.response, sample.label)


def f1(args: Any, sample: Any) -> float:
    """SQuAD's overlap of words, and as in HotpotQA nothing for a yes or no in part."""
    ours, theirs = (_words(str(text)) for text in (sample.response, sample.label))
    if ours != theirs and {"yes", "no", "noanswer"} & {" ".join(ours), " ".join(theirs)}:
        return 0.0
    return 2 * (Counter(ours) & Counter(theirs)).total() / max(len(ours) + len(theirs), 1)


def gpqa(args: Any, sample: Any) -> float:
    """Multiple choice. The label is the right choice's letter, index or text."""
    given, label = sample.metadata.get, sample.label
    choices = given("choices") or []
    texts = [_words(str(x)) for x in (choices.values() if isinstance(choices, dict) else choices)]
    letters = [
        x.upper() for x in given("valid_letters") or string.ascii_uppercase[: len(texts) or 10]
    ]
    right = str(given("correct_letter") or label).strip().upper()
    if isinstance(label, int | float) and right not in letters:
        right = letters[int(label)]
    elif right not in letters and _words(right) in texts:
        right = letters[texts.index(_words(right))]
    reply = sample.response.rpartition("</think>")[2]
    for found in (["".join(x) for x in STATED.findall(reply)], re.findall(r"\b[A-Z]\b", reply)):
        if right in letters and (named := [x for x in found if x in letters]):
            return float(named[-1] == right)
    by_letter = dict(zip(letters, texts, strict=False))
    wanted = by_letter.get(right) if right in letters else _words(right)
    return float(bool(wanted) and f" {' '.join(wanted or ())} " in f" {' '.join(_words(reply))} ")


def ifbench(args: Any, sample: Any) -> float:
    """Whether the response follows all of its metadata's instructions, by IFBench's checkers."""
    from ifbench.instructions_registry import INSTRUCTION_DICT

    names, settings = sample.metadata["instruction_id_list"], sample.metadata.get("kwargs") or {}
    for at, name in enumerate(names):
        given = settings if isinstance(settings, dict) else settings[at] or {}
        checker = INSTRUCTION_DICT[name](name)
        checker.build_description(**{key: x for key, x in given.items() if x is not None})
        if "prompt" in (checker.get_instruction_args() or ()):
            checker.build_description(prompt=sample.metadata.get("prompt_text") or "")
        if not (sample.response.strip() and checker.check_following(sample.response)):
            return 0.0
    return 1.0


def random(args: Any, sample: Any) -> float:
    return float(secrets.randbits(1))


def dapo_score(response: str, label: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    """1 or -1, for the whole number after the last `Answer:`, or for a box near the very end."""
    if strict_box_verify:
        answer = last_boxed(response[-100:])
        is_right = answer == str(label)
    else:
        line = ["", *re.findall(r"(?i)answer\s*:\s*(.+)", response[-300:])][-1]
        line = re.sub(r"<\|\w+\|>|\^\{?\\circ|\{,\}|,\\!|,(?=\d{3})", "", line.rpartition("=")[2])
        # Words and marks may surround the number, but no other mathematics may.
        found = re.fullmatch(r"(?:\\(?:boxed|text\w*)|[^\d\\-])*(-?\d+)(?:\\text|[^\d\\])*", line)
        answer = found and found[1]
        is_right = answer is not None and Decimal(answer) == Decimal(str(label).replace(",", ""))
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": answer}


def last_boxed(text: str) -> str | None:
    """The content of the last box, if its braces close."""
    _, found, rest = text.rpartition(BOX)
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest) if found else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()]
    return None


def is_correct(text: str, label: Any) -> bool:
    """Whether the last box equals the label."""
    # LaTeX reads 1e-05 as Euler's number less 5.
    label = format(Decimal(repr(label)), "f") if isinstance(label, float) else str(label)
    answer = last_boxed(text) or ""
    answer, label = (x.strip().strip("$").lower() for x in (answer, last_boxed(label) or label))
    if not (answer and label):
        return False
    fractions = [PLAIN_FRACTION.fullmatch(re.sub(r"\s", "", x)) for x in (answer, label)]
    if fractions[0] and fractions[1]:  # One that is not reduced is wrong.
        ours, theirs = ([part for part in x.groups() if part] for x in fractions if x)
        return ours == theirs
    if answer == label:
        return True
    # Its default rounds to six decimals, which makes all small numbers equal.
    return bool(verify(_parsed(label), _parsed(answer), float_rounding=14, timeout_seconds=None))


def _words(text: str) -> list[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")]


def _parsed(latex: str) -> list:
    """Only through the LaTeX grammar: math-verify's other reader hands text to `eval`."""
    return parse(f"{BOX}{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)
