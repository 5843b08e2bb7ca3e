"""Splitting a sequence over ranks: scatter and gather, column and row linears, gradient hooks, the token layout."""

from .hooks import reduce_marked_gradients
from .linear_ops import column_linears, row_linear

__all__ = ["column_linears", "reduce_marked_gradients", "row_linear"]
