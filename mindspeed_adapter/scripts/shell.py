"""The commands of a shell script, with its variables filled in. Nothing in it is ever run.

It knows assignments, arrays, integer arithmetic and `if` on a comparison. What only running could
tell, such as a command's output, is empty, and such a test is false.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

from mindspeed_adapter.errors import AdapterError

LONGEST = 1 << 18  # Characters of a script, or of a variable.
INSIDE = r"(?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+"
EXPANSION = rf"\$\({INSIDE}\)|`[^`]*+`|\$\{{[^}}]*+\}}|\$\w++"
PIECE = re.compile(rf"""'[^']*+'|"(?:\\.|{EXPANSION}|[^"])*+"|{EXPANSION}|\\.|[^\s;|&()<>]""", re.S)
TOKEN = re.compile(rf"\\\n|#[^\n]*+|\d?[<>]++&?|[\n;|&()]|(?:{PIECE.pattern})++", re.S)
OPERATORS: dict[Any, Callable] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod},
    **{ast.Div: operator.floordiv, "=": operator.eq, "==": operator.eq, "!=": operator.ne},
    **{f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


def commands(text: str) -> Iterator[list[str]]:
    variables: dict[str, str] = {}
    branches: list[list[bool]] = []  # For each open `if`, which of its branches are taken.
    for words in _statements(text):
        if words[0] in ("if", "elif", "else"):
            branches += [[]] * (words[0] == "if" or not branches)
            test = [x for word in words[1:] for x in _expand(word, variables)]
            branches[-1].append(not any(branches[-1]) and (words[0] == "else" or _holds(test)))
        elif words[0] == "fi":
            del branches[-1:]
        if words[0] in ("if", "elif", "fi") or not all(each[-1] for each in branches):
            continue
        words = [word for word in words if word not in ("then", "else", "export")]
        while words and (found := re.fullmatch(r"(\w+)(\+?)=(.*)", words[0], re.S)):
            name, appends, value = found.groups()
            values, words = ([value], words[1:]) if words[1:2] != ["("] else (["", *words[2:]], [])
            joined = " ".join("".join(_expand(x, variables, splits=False)) for x in values)
            variables[name] = _bounded(variables.get(name, "") * bool(appends) + joined)
        yield [x for word in words for x in _expand(word, variables)]


def _statements(text: str) -> Iterator[list[str]]:
    words: list[str] = []
    is_array = is_redirected = False
    for token in TOKEN.findall(_bounded(text) + "\n"):
        if token == "\\\n" or token[0] == "#" or (is_array and token == "\n"):
            continue
        if token == "(" and words and words[-1].endswith("="):
            is_array = True
        elif token in "\n;|&()":
            yield from [words] * bool(words)
            words, is_array = [], False
            continue
        was_redirected, is_redirected = is_redirected, bool(re.match(r"\d?[<>]", token))
        words += [token] * (not (was_redirected or is_redirected))


def _expand(word: str, variables: dict[str, str], splits: bool = True) -> list[str]:
    """A word's fields. NUL stands for a space that splits."""

    def substitute(text: str) -> str:
        if text[0] == "\\":
            return "" if text[1] == "\n" else text[1] if text[1] in '$`"\\' else text
        if text.startswith("$(("):
            return _calculate(re.sub(r"\$?\{?([A-Za-z_]\w*)\}?", lookup, text[1:]))
        found = re.fullmatch(r"\$\{?(\w+)(?:\[[@*]\])?(?::?[-=](.*?))?\}?", text, re.S)
        value = found and (variables.get(found[1]) or "".join(_expand(found[2] or "", variables)))
        return re.sub(r"\s+", "\0", value or "") if splits and "[@]" in text else value or ""

    def lookup(found: re.Match) -> str:
        return variables.get(found[1]) or "0"

    text = ""
    for piece in PIECE.findall(word):
        if piece[0] == '"':
            piece = re.sub(rf"\\.|{EXPANSION}", lambda x: substitute(x[0]), piece[1:-1], flags=re.S)
        elif piece[0] in "'\\":
            piece = piece[1:-1] if piece[0] == "'" else piece[1:].strip("\n")
        elif piece[0] in "$`" and piece[1:]:
            piece = re.sub(r"\s+", "\0", substitute(piece)) if splits else substitute(piece)
        text = _bounded(text + piece)
    return [field for field in text.split("\0") if field] or [""] * (word[:1] in ("'", '"'))


def _calculate(expression: str) -> str:
    def value(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return OPERATORS[type(node.op)](value(node.left), value(node.right)) % 2**63
        return operator.index(ast.literal_eval(node))

    try:
        return str(value(ast.parse(expression, mode="eval").body))
    except (SyntaxError, ValueError, TypeError, KeyError, ArithmeticError, RecursionError):
        return ""


def _holds(test: list[str]) -> bool:
    match test[1:-1]:
        case ["-n" | "-z" as sign, *text]:
            return any(text) == (sign == "-n")
        case [left, "=" | "==" | "!=" as sign, right]:
            return OPERATORS[sign](left, right)
        case [left, sign, right] if re.fullmatch(r"(-?\d{1,18} ){2}", f"{left} {right} "):
            return sign in OPERATORS and OPERATORS[sign](int(left), int(right))
    return False


def _bounded(text: str) -> str:
    if len(text) > LONGEST:
        raise AdapterError(f"A script, or one of its variables, has over {LONGEST:,} characters.")
    return text
