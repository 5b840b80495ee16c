"""Runs calls: finding the devices, the pool of workers, the GPU lock, and the search for a failure."""
