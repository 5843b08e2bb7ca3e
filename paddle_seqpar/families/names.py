"""Where transformers stores each of a model's parameters. One table serves import and export."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from .parts import Placement

EXPERT = "{e}"


@dataclass(frozen=True)
class Weight:
    """One parameter. Several with the same `stored` name lie side by side along their last axis, in table order."""

    name: str  # as in named_parameters()
    stored: str  # as in the files of the family's head class
    shape: tuple[int, ...]  # of the whole parameter; a linear layer's is [in, out]
    transposed: bool = False  # stored as [out, in]
    optional: bool = False  # part of a head: if the files lack it, it starts fresh
    positions: bool = False  # a row for each position: the stored rows are cut or repeated to fit
    tokens: bool = False  # a row for each token: rows are added for a larger vocabulary
    loaded: str = ""  # as in a model that transformers has loaded; peft's files use it, and a model's files may
    blocks: int = 1  # the stored last axis is so many equal blocks, each with a stretch of every parameter in turn
    is_stack: bool = False  # a linear layer's weight for each expert, `[experts, in, out]`
    in_row: bool = False  # stored with one more axis in front, of size 1
    float32: bool = False  # in an export of any dtype

    @property
    def axes(self) -> tuple[int, ...]:
        """The parameter's axes, in their order on disk."""
        axes = tuple(range(len(self.shape)))
        return axes if not self.transposed else (0, 2, 1) if self.is_stack else axes[::-1]

    @property
    def is_apart(self) -> bool:
        """Whether each expert has a tensor of its own."""
        return EXPERT in self.stored

    @property
    def tensors(self) -> list[str]:
        return [self.stored.replace(EXPERT, str(e)) for e in range(self.shape[0] if self.is_apart else 1)]


@dataclass(frozen=True)
class Names:
    """A family's names on disk. `stored` maps the start of a parameter's name to the start of its name there.

    The longest start that fits holds, and `{n}` stands for a block's number. A name with `{e}` is one for each expert.
    """

    stored: Mapping[str, str]
    prefixes: tuple[str, ...] = ()  # of the base model's tensors; files may have any of these, or none
    tied: Mapping[str, str] = field(default_factory=dict)  # a copy that files may hold -> the tensor that it copies
    unused: Sequence[str] = ()  # shell patterns, without the prefix, of buffers and of other tasks' heads
    older_endings: Mapping[str, str] = field(default_factory=dict)  # how a stored name used to end -> how it does now
    optional: tuple[str, ...] = ()  # starts of the names of parameters that the files may lack
    # Patterns, as in `unused`, of tensors that an export copies unchanged. It then spells all names as its source does.
    kept: Sequence[str] = ()
    predictors: str = ""  # the field that counts the layers among those which predict further tokens
    transposes: bool = True  # whether a linear layer's weight is stored as [out, in]
    transposes_stacks: bool = True  # the same, for the experts'
    loaded: Mapping[str, str] = field(default_factory=dict)  # the entries that differ in a loaded model
    interleaved: Mapping[str, int] = field(default_factory=dict)  # a piece of a stored name -> `Weight.blocks`
    in_rows: tuple[str, ...] = ()  # endings of the names of parameters that are `Weight.in_row`

    def weight(self, name: str, placement: Placement) -> Weight:
        stored, is_stack = _looked_up(self.stored, name), placement.is_linear and len(placement.shape) == 3
        transposed = self.transposes_stacks if is_stack else placement.is_linear and self.transposes
        return Weight(
            name,
            stored,
            placement.shape,
            transposed=transposed or placement.is_filter,
            optional=name.startswith(self.optional),
            positions=placement.rows == "positions",
            tokens=placement.rows == "tokens",
            loaded=_looked_up({**self.stored, **self.loaded}, name),
            blocks=next((blocks for piece, blocks in self.interleaved.items() if piece in stored), 1),
            is_stack=is_stack,
            in_row=name.endswith(self.in_rows),
            float32=placement.float32,
        )

    def plain(self, stored: str) -> str:
        """What all the spellings of a stored name have in common."""
        for older, newer in self.older_endings.items():
            if stored.endswith(older):
                stored = stored.removesuffix(older) + newer
        return stored.removeprefix(next(filter(stored.startswith, self.prefixes), ""))


def _looked_up(table: Mapping[str, str], name: str) -> str:
    block, words = re.match(r"layers\.(\d+)", name), name.split(".")
    for count in range(len(words), 0, -1):
        start = ".".join(words[:count])
        for key in (start, start.replace(block[0], "layers.{n}") if block else start):
            if key in table:
                return table[key].format(n=block and block[1], e=EXPERT) + name.removeprefix(start)
    raise KeyError(f"the family gives no name on disk for {name}")


def in_blocks(stored_block: str, names: Mapping[str, str], block: int | str = "{n}") -> dict[str, str]:
    """Entries of `Names.stored`, from names inside a block. What they leave out has our name there too."""
    inside = {f"layers.{block}.{ours}": f"{stored_block}.{theirs}" for ours, theirs in names.items()}
    return {f"layers.{block}": stored_block} | inside


def experts_apart(
    experts: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, str]:
    """Names inside a block, for files with three linear layers for each expert."""
    roles = {"gate": gate, "up": up, "down": down}
    return {f"mlp.experts.{role}_proj": f"{experts}.{EXPERT}.{name}" for role, name in roles.items()}


def experts_fused(gate_up: str, down: str, kind: str = "weight") -> dict[str, str]:
    """The same, for files with two tensors for all the experts."""
    return {f"mlp.experts.{role}_proj.{kind}": down if role == "down" else gate_up for role in ("gate", "up", "down")}


def as_loaded(weights: Iterable[Weight]) -> list[Weight]:
    return [replace(weight, stored=weight.loaded) for weight in weights]


def by_stored_name(weights: Iterable[Weight]) -> dict[str, list[Weight]]:
    groups: dict[str, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(weight.stored, []).append(weight)
    return groups


def stored_shape(parts: Sequence[Weight]) -> tuple[int, ...]:
    """With all the experts, even if they are stored apart."""
    shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    return tuple(shape[axis] for axis in parts[0].axes)
