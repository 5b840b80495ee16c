"""pytest's side of a run: options, collection, scheduling, coverage and the terminal."""
