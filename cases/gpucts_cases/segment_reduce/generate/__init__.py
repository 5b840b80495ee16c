"""Calls: valid ones, those for special purposes, and the values that go into both."""
