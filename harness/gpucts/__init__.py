"""The harness: it runs cases and reports on them. Every worker imports this file, so keep it empty."""

__version__ = "0.1.0"
