"""Files, folders and bytes that other compilers made, kept under graph keys."""
