"""Reference implementations and models. They use only NumPy: no torch, SciPy, pytest or harness code."""
