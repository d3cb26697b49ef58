"""The node compile cache: one descriptor and one matcher for memory, the store and packs."""
