"""How to run and report. Every worker imports this package, so it imports next to nothing."""

__version__ = "0.1.0"
