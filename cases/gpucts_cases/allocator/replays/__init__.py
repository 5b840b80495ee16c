"""Replays of a job's requests: from a snapshot of the user's own job, or from a built-in pattern."""
