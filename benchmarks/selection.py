"""The filters that select a run's measurements."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Selection:
    """An empty filter selects everything."""

    groups: Sequence[str]
    cases: Sequence[str]  # Substrings of case names.
    contenders: Sequence[str]  # Prefixes of contender names, such as "kernelmill".
    variants: Sequence[str]  # Substrings of variant names.
    threads: Sequence[int]

    def selects_case(self, group: str, name: str) -> bool:
        return (not self.groups or group in self.groups) and _matches_any(name, self.cases)

    def selects_contender(self, contender: str) -> bool:
        return not self.contenders or contender.startswith(tuple(self.contenders))

    def selects_variant(self, name: str) -> bool:
        return _matches_any(name, self.variants)


def _matches_any(name: str, substrings: Sequence[str]) -> bool:
    return not substrings or any(substring in name for substring in substrings)
