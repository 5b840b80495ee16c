"""What all programs of steps share: what a step is, and one executor, script writer and shrinker."""
