"""Reads the files that describe known defects."""
