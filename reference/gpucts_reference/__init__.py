"""What is right. NumPy only: nothing here imports torch, SciPy, pytest or the harness."""

from gpucts_reference.moved import MOVED
from gpucts_reference.redirect import redirect

redirect(MOVED)
