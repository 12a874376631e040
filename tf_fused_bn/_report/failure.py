"""The report's errors."""

import re


class Failure(ValueError):
    """Its message is for the user, and needs no traceback."""


def gist(error: Exception) -> str:
    """Keras puts the cause below a line of its own for each layer that the error passed."""
    lines = (line.strip() for line in re.sub(r"\x1b\[\d*m", "", str(error)).splitlines())
    causes = (line for line in lines if line and not line.startswith("Exception encountered"))
    return next(causes, type(error).__name__)[:300]
