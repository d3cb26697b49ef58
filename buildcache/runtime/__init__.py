"""Runs a root model: memory segments, variables, inputs and tasks."""
