"""Checks and times the C API on NumPy or CuPy. Only the `benchbn` command is public."""
