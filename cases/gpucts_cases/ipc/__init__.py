"""Tensors shared between two processes through torch."""
