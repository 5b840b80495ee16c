"""Code that runs in the interpreter under test. It may import only the standard library and torch."""
