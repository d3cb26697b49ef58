"""The root model: its stored form, its types and its relocation."""
