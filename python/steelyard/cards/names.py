"""Parsing of name lists, and hints for unknown names. The command line's parser imports this, so it must load fast."""

import re
from collections.abc import Sequence
from difflib import get_close_matches


def split_names(text: str) -> list[str]:
    """Split `text` at the commas that are outside brackets, quotes and backticks."""
    names, start, depth = [], 0, 0
    for token in re.finditer(r"""`[^`]*`|'[^']*'|"[^"]*"|[][(),]""", text):
        if token[0] in "([":
            depth += 1
        elif token[0] in ")]":
            depth -= 1
        elif token[0] == "," and depth <= 0:
            names.append(text[start : token.start()])
            start = token.end()
    names.append(text[start:])
    return [name.strip() for name in names if name.strip()]


def format_name_hint(name: str, known_names: Sequence[str]) -> str:
    """Return the suffix of an error about an unknown `name`: the closest of `known_names`, or else all of them."""
    by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    if matches := get_close_matches(name.lower(), by_lowercase, n=1):
        return f"; did you mean {by_lowercase[matches[0]]!r}?"
    return f"; the choices are: {', '.join(by_lowercase.values())}"
