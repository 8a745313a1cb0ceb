"""The severity of a verdict or of an audit check."""

from enum import StrEnum
from typing import TypeAlias


class Severity(StrEnum):
    """Severity levels, in ascending order. The values appear in JSON results, and as CSS classes in reports."""

    SKIPPED = "skipped"
    OK = "ok"
    WARNING = "warning"
    SERIOUS = "serious"

    def __repr__(self) -> str:
        # Users print `result.verdict`, a tuple, which shows the repr of its items.
        return repr(self.value)

    @property
    def rank(self) -> int:
        """The sort key. Comparing the members themselves would order them alphabetically."""
        return list(Severity).index(self)


Verdict: TypeAlias = tuple[Severity, str]  # the second item is the message
