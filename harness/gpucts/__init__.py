"""How to run and report. Every worker imports this package, so it imports next to nothing."""

from gpucts.moved import MOVED
from gpucts_reference.redirect import redirect

__version__ = "0.1.0"

redirect(MOVED)
