"""The command line: the self-test, and loading a model file for the report."""
