"""The engine, its optimizer, and the loops that the commands run."""
