"""Runs in the interpreter under test: the standard library and torch, nothing else."""
