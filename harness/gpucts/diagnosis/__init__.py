"""What goes with a failure: its message, second opinions, and a script that reproduces it."""
