"""The cases of torch.segment_reduce and its gradient."""
