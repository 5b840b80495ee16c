"""What cuda.h promises about the virtual memory calls: a model, and the checks of a driver against it."""
