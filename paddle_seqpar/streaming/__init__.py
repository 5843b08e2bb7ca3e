"""The one mechanism behind every chunked op: run a function a piece at a time, and again in backward."""
