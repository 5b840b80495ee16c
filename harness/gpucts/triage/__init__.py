"""From a saved failure to a bug report, a known entry or the guilty build."""
