"""Command lines: their outputs, and what they printed."""
