"""Hugging Face's weight files, under our parameter names. It needs no Paddle, so commands check them before ranks."""

from .names import NameTable, Weight, name_table
from .reader import PretrainedWeights

__all__ = ["NameTable", "PretrainedWeights", "Weight", "name_table"]
