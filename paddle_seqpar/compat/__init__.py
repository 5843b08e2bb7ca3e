"""Every patch of Paddle or the C library, and every use of a private name of Paddle, each with its reason.

Nothing is applied on import. A test in tests/compat/ fails when a workaround can go, or when a private name changes.
"""
