"""Builds all test cases of an elementwise operator from a short declaration of it."""
