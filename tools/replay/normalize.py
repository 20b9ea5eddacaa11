"""Removes from C and from assembly what a rename may change."""

import re
from collections.abc import Callable, Iterable

_C_TOKEN = re.compile(
    r"""/\*.*?\*/ | //[^\n]* | \#\s*include[^\n]*
    | ( "(?:\\.|[^"\\])*" | \.?\d(?:[eEpP][-+]|[\w.])* | \w+
      | <<=? | >>=? | -> | \+\+ | -- | && | \|\| | [-+*/%&|^<>=!]= | \S )""",
    re.DOTALL | re.VERBOSE,
)
_C_RESERVED = re.compile(
    r"bool|break|case|char|const|continue|default|do|double|else|enum|false|float|for|goto|if"
    r"|inline|int|long|restrict|return|short|signed|sizeof|static|struct|switch|true|typedef|union"
    r"|unsigned|void|volatile|while|NULL|INFINITY|NAN|size_t|ptrdiff_t|u?int\w+_t|_\w+"
)
_ASSEMBLY_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|[\w.]+|\S')
_ASSEMBLY_IGNORED = re.compile(r"^\s*(#|@|//|\.file|\.ident|\.addrsig).*", re.MULTILINE)
_ASSEMBLY_SYMBOL = re.compile(r"^(?:\s*\.(?:set|l?comm)\s+([\w.]+),|([\w.]+):)", re.MULTILINE)


def tokenize_source(source: str) -> list[str]:
    """Without comments and #include lines."""
    return [token for token in _C_TOKEN.findall(source) if token]


def normalize_source(tokens: Iterable[str]) -> str:
    """Numbers the identifiers. Replacing every call of one runtime function by another also
    looks like a rename: only the object code shows that."""
    return _number_names(
        tokens, lambda token: token.isidentifier() and not _C_RESERVED.fullmatch(token)
    )


def normalize_assembly(assembly: str) -> str:
    """Numbers the symbols that `assembly` defines. External ones, such as `expf`, keep names."""
    assembly = _ASSEMBLY_IGNORED.sub("", assembly)
    symbols = {assigned or label for assigned, label in _ASSEMBLY_SYMBOL.findall(assembly)}
    return _number_names(_ASSEMBLY_TOKEN.findall(assembly), symbols.__contains__)


def _number_names(tokens: Iterable[str], is_name: Callable[[str], bool]) -> str:
    tokens = list(tokens)
    names = filter(is_name, dict.fromkeys(tokens))
    numbers = {name: f"`{index}" for index, name in enumerate(names)}
    return " ".join(map(numbers.get, tokens, tokens))
