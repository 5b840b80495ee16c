"""The conformance cases, one package for each subsystem."""

from gpucts_cases.moved import MOVED
from gpucts_reference.redirect import redirect

redirect(MOVED)
