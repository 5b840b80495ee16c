"""How to run and report. Every worker imports this package, so it imports nothing itself."""

__version__ = "0.1.0"
