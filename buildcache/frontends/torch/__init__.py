"""PyTorch callables: recorded, compiled by AOTInductor, and checked at each call."""
