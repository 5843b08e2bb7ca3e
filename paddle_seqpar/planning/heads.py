"""Which rank attends with which heads."""

from __future__ import annotations

from dataclasses import dataclass

from .masks import Span
from .order import end_to_end


@dataclass(frozen=True)
class Heads:
    """A run of a model's query heads, of which `group_size` in a row share a key/value head."""

    queries: Span
    group_size: int

    @classmethod
    def of(cls, query_heads: int, kv_heads: int) -> Heads:
        return cls(Span(0, query_heads), query_heads // kv_heads)

    @property
    def keys(self) -> Span:
        """The key/value heads that these query heads read. Neighbouring runs may both read the one between them."""
        first = self.queries.start // self.group_size
        return Span(first, (self.queries.stop - 1) // self.group_size + 1 if self.queries.size else first)

    def split(self, parts: int) -> tuple[Heads, ...]:
        """Runs whose sizes differ by one at most. With fewer heads than parts, the last are empty."""
        share, extra = divmod(self.queries.size, parts)
        runs = end_to_end(share + (part < extra) for part in range(parts))
        return tuple(Heads(run.shifted(self.queries.start), self.group_size) for run in runs)

    def kv_head_of_each(self) -> list[int]:
        """For each query head, its key/value head, counted from the first of `keys`."""
        return [head // self.group_size - self.keys.start for head in range(*self.queries)]
