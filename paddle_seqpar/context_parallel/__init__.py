"""A sequence split over the sep ranks: its layout, and attention over it in chunks (FPDT) or whole (Ulysses)."""
