"""Sequences: fixed scenarios, and a state machine that plans more."""
