"""Compares something compiled with the plain engine, in another process. It knows no model."""
