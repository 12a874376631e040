"""Build tooling. None of it is installed."""
