"""Plain data and arithmetic that need no Paddle."""
