"""torch.segment_reduce: docs/segment_reduce.md says what is checked and why."""
