"""Turns a saved failure into a bug report or a known-defect entry, and installs builds for bisecting."""
