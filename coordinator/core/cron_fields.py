"""The five fields of a cron expression, read as k3s reads them."""

import re
from dataclasses import dataclass

from coordinator.core.errors import UsageError

_TERM = re.compile(r"(?:[*?]|(?P<first>[0-9a-z]+)(?:-(?P<last>[0-9a-z]+))?)(?:/(?P<step>[0-9]+))?")


@dataclass(frozen=True)
class _Field:
    name: str
    low: int
    high: int
    words: tuple[str, ...] = ()

    def expand(self, text: str) -> str:
        """`*` if the field restricts nothing in k3s's sense, else the list of its values."""
        values: set[int] = set()
        unrestricted = False
        # k3s ignores stray commas.
        for term in [term for term in text.split(",") if term] or [text]:
            match = _TERM.fullmatch(term.lower())
            if not match:
                raise self._refusal(term)
            step = int(match["step"] or 1)
            if step == 0:
                raise UsageError(f"the {self.name} field has a step of 0 in {term!r}", "use 1 or more")
            first, last = self.low, self.high
            if match["first"]:
                first = self._value(match["first"], term)
                if match["last"] or not match["step"]:
                    last = self._value(match["last"] or match["first"], term)
            elif step == 1:
                unrestricted = True
            if first > last:
                raise UsageError(
                    f"the {self.name} field's range {term!r} runs backwards",
                    f"split it in two, as in {first}-{self.high},{self.low}-{last}",
                )
            values.update(range(first, last + 1, step))
        return "*" if unrestricted else ",".join(map(str, sorted(values)))

    def _value(self, word: str, term: str) -> int:
        if word in self.words:
            return self.low + self.words.index(word)
        if word.isdigit() and self.low <= int(word) <= self.high:
            return int(word)
        raise self._refusal(term)

    def _refusal(self, term: str) -> UsageError:
        words = f" or {self.words[0]}-{self.words[-1]}" if self.words else ""
        return UsageError(
            f"the {self.name} field cannot hold {term!r}",
            f"use {self.low}-{self.high}{words}, *, or lists (a,b), ranges (a-b) and steps (*/n) of them",
        )


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day-of-month", 1, 31),
    _Field("month", 1, 12, _MONTHS),
    _Field("weekday", 0, 6, ("sun", "mon", "tue", "wed", "thu", "fri", "sat")),
)


def expand_fields(text: str) -> list[str]:
    """Each field as `*` or a plain list of numbers, on which cronsim and k3s agree.

    Both OR the two day fields unless one is a star, but cronsim would take `*/2` for a star.
    """
    parts = text.split()
    if len(parts) != len(_FIELDS):
        raise UsageError(
            f"it needs 5 fields ({', '.join(field.name for field in _FIELDS)}) and has {len(parts)}",
            "write one such as '0 */12 * * *', '@daily' or '@every 6h'",
        )
    return [field.expand(part) for field, part in zip(_FIELDS, parts, strict=True)]
