"""torch.hypot."""
