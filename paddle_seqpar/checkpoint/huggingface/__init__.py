"""Hugging Face's weight files, under our parameter names. It needs no Paddle, so commands check them before ranks."""

from .names import NameTable, Weight
from .reader import PretrainedWeights
from .tables import name_table

__all__ = ["NameTable", "PretrainedWeights", "Weight", "name_table"]
