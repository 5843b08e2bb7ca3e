"""The commands, and how they start and watch their ranks."""
