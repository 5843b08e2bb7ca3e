"""Our checkpoint format, and import from and export to Hugging Face's."""
