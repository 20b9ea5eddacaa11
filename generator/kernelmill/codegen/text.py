"""Escapes user-supplied text for C comments, string literals and identifiers."""

import re
import unicodedata
from collections.abc import Iterable


def escape_comment(text: object) -> str:
    """For the inside of a block comment: one line of ASCII that cannot end or continue it."""
    line = ascii(str(text))[1:-1].replace("\\'", "'").replace("\\", "%")
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line)


def format_string_literal(text: object) -> str:
    """A string literal. `?` is escaped because of trigraphs."""
    characters = (
        chr(byte)
        if 32 <= byte < 127 and byte not in b'"\\?'
        else _ESCAPES.get(byte, f"\\{byte:03o}")
        for byte in str(text).encode(errors="replace")
    )
    return f'"{"".join(characters)}"'


_ESCAPES = {ord('"'): '\\"', ord("\\"): "\\\\", ord("\n"): "\\n", ord("?"): "\\?"}


def make_identifier(text: str) -> str:
    """Lower-case letters, digits and single underscores, starting with a letter."""
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = re.sub(r"[^a-z0-9]+", "_", ascii_text.lower())[:48].strip("_")
    return name if name[:1].isalpha() else f"n{name}"


def make_identifiers(texts: Iterable[str]) -> list[str]:
    """An identifier for each text, all different."""
    names: dict[str, None] = {}
    for index, text in enumerate(texts):
        name = make_identifier(text)
        while name in names:
            name = f"{name}_{index}"
        names[name] = None
    return list(names)
