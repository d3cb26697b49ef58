"""Caches what any other compiler makes: files, folders, bytes and whole command lines."""
