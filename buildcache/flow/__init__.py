"""The steps of a session's calls: looking up, loading, compiling and publishing."""
