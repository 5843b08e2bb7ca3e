"""Where transformers stores each of a model's parameters. One table a family serves import and export both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Weight:
    """One parameter. Several with the same `stored` name lie side by side along their last axis, in table order."""

    name: str  # as in named_parameters()
    stored: str  # as in the files of the family's head class
    shape: tuple[int, ...]  # of the whole parameter; a linear layer's is [in, out]
    transposed: bool = False  # stored as [out, in]
    optional: bool = False  # part of a head: if the files lack it, it starts fresh
    positions: bool = False  # a row for each position: the stored rows are cut or repeated to fit


@dataclass(frozen=True)
class NameTable:
    weights: Sequence[Weight]
    prefix: str = ""  # of the base model's tensors; a model saved without its head lacks it
    tied: Mapping[str, str] = field(default_factory=dict)  # a copy that files may hold -> the tensor that it copies
    unused: Sequence[str] = ()  # shell patterns, without the prefix, of buffers and of other tasks' heads
    older_endings: Mapping[str, str] = field(default_factory=dict)  # how a stored name used to end -> how it does now

    def by_stored_name(self) -> dict[str, list[Weight]]:
        groups: dict[str, list[Weight]] = {}
        for weight in self.weights:
            groups.setdefault(weight.stored, []).append(weight)
        return groups


def stored_shape(parts: Sequence[Weight]) -> tuple[int, ...]:
    shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
    return shape[::-1] if parts[0].transposed else shape


def linear(
    name: str, stored: str, inputs: int, outputs: int, bias: bool, *, transposed: bool = True, optional: bool = False
) -> list[Weight]:
    weight = Weight(f"{name}.weight", f"{stored}.weight", (inputs, outputs), transposed, optional)
    return [weight, Weight(f"{name}.bias", f"{stored}.bias", (outputs,), optional=optional)] if bias else [weight]


def norm(name: str, stored: str, size: int, bias: bool = False, *, optional: bool = False) -> list[Weight]:
    parts = ("weight", "bias") if bias else ("weight",)
    return [Weight(f"{name}.{part}", f"{stored}.{part}", (size,), optional=optional) for part in parts]
