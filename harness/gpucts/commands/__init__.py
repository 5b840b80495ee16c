"""One module for each command of `gpucts`."""
