"""What identifies a build: its source, its options and its fingerprint."""
