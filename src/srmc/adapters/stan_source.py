"""What srmc reads from the text of a valid Stan program, where the compiled model does not tell."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

_COMMENT_OR_STRING = re.compile(r'"[^"]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INCLUDE = re.compile(rf"""#include\s*["<']?([^\s"<>']+)[">']?|{_COMMENT_OR_STRING.pattern}""", re.DOTALL)
_BLOCK = re.compile(r"\b(transformed\s+\w+|generated\s+quantities|functions|data|parameters|model)\s*\{")
_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_SQUARE_TYPES = "cov_matrix", "corr_matrix", "cholesky_factor_cov", "cholesky_factor_corr"
# With all brackets masked: any array sizes, the type, its bounds, its sizes, and the names.
_DECLARATION = re.compile(r"\s*(?:array\s*\[(_*)\])?\s*(\w+)\s*(?:<[^>]*>)?\s*(?:\[(_*)\]|\(_*\))?([\w\s,]+)")


def read_source(path: Path) -> str:
    """Stan's syntax is ASCII, so the encoding matters only to comments and messages."""
    return path.read_text("utf-8-sig", errors="replace")


@dataclass(frozen=True)
class StanSource:
    text: str  # With each `#include` replaced by its file.
    code: str  # The same, with spaces in place of comments and strings.

    @classmethod
    def from_text(cls, text: str, directory: Path) -> Self:
        def expand(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0]
            path = directory / match[1]  # As in stanli, the working directory comes second.
            return _INCLUDE.sub(expand, read_source(path if path.exists() else Path(match[1]))) + "\n"

        text = _INCLUDE.sub(expand, text)
        return cls(text, _COMMENT_OR_STRING.sub(lambda match: " " * len(match[0]), text))

    def truncate(self, last_block: str) -> str:
        """Return the program up to the end of `last_block`, or all of it if it has no such block."""
        return self.text[: self._find_block(last_block).stop + 1] if self.has_block(last_block) else self.text

    def has_block(self, name: str) -> bool:
        return self._find_block(name) != slice(0, 0)

    def parse_data_declarations(self) -> dict[str, list[str] | None]:
        """Return the expression for each size of each data variable, or None for a tuple."""
        block, declarations = self.code[self._find_block("data")], {}
        for match in _DECLARATION.finditer(_mask_brackets(block)):
            array_sizes, sizes = (_split_list(block[slice(*match.span(group))]) for group in (1, 3))
            sizes = sizes * (2 if match[2] in _SQUARE_TYPES and len(sizes) == 1 else 1)
            sizes += ["2"] * match[2].startswith("complex")
            for name in _split_list(match[4]):
                declarations[name] = None if match[2] == "tuple" else array_sizes + sizes
        return declarations

    def _find_block(self, name: str) -> slice:
        masked = _mask_brackets(self.code)
        for match in _BLOCK.finditer(masked):
            if match[1].split() == name.split():
                return slice(match.end(), masked.index("}", match.end()))
        return slice(0, 0)


def _mask_brackets(code: str) -> str:
    """Replace everything inside the outermost brackets with underscores."""
    characters, depth = [], 0
    for character in code:
        depth -= character in _BRACKETS.values()
        characters.append("_" if depth else character)
        depth += character in _BRACKETS
    return "".join(characters)


def _split_list(code: str) -> list[str]:
    return [code[slice(*match.span())].strip() for match in re.finditer("[^,]+", _mask_brackets(code))]
