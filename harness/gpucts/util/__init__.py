"""Small helpers for files, text and lists. They know nothing of the suite."""
