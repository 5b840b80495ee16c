"""Prints a command's result."""

import os
import sys


def print_result(text: str) -> None:
    """The reader may stop early, as `| head` does. That is no error, and leaves the exit status alone."""
    try:
        print(text, flush=True)
    except BrokenPipeError:  # Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
