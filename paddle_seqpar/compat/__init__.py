"""Everything that reaches into Paddle's internals to get round a fault, each with its reason.

Nothing is applied on import. tests/compat/ shows the faults on plain Paddle, so a test fails when a
workaround can go.
"""
