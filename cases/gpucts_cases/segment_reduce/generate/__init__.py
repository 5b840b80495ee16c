"""Generates valid calls (valid.py), calls for special purposes (special.py) and their data (values.py)."""
