"""Attention over a sequence that is split across ranks: chunked (FPDT) or whole (Ulysses)."""
