"""Megatron-style sequence parallelism on the mp ranks: scatter and gather, linears, and gradient hooks."""
