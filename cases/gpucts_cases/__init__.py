"""The conformance cases, one package for each subsystem."""
