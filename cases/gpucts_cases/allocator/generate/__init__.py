"""Sequences of steps, generated and fixed, and cycles."""
