"""What is right. NumPy only: nothing here imports torch, SciPy, pytest or the harness."""
