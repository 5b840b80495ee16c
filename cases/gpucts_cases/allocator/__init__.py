"""PyTorch's caching allocator, against a model and against the driver."""
