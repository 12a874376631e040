"""Which TensorFlow is installed. As a script, it prints that for the Python that runs it."""

import importlib.metadata
import sys

# Older ones lack XLA's ffi.h. A C++ op loads within one minor version only.
SUPPORTED = ("2.20", "2.21", "2.22")
ANY_SUPPORTED = f"tensorflow>={SUPPORTED[0]},<={SUPPORTED[-1]}.999"
NUMPY = "numpy<2.6"  # TensorFlow allows 2.6, and then fails on import.


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def installed() -> importlib.metadata.Distribution | None:
    """Whichever of its packages supplied it. Exits if it is not supported."""
    for name in ("tensorflow", "tensorflow-cpu", "tf-nightly"):
        for found in importlib.metadata.distributions(name=name):
            # During a build, pip adds a finder that gives our own metadata under any name.
            if found.name.replace("_", "-") != name:
                continue
            if minor(found.version) not in SUPPORTED:
                sys.exit(
                    f"{name} {found.version} is installed, but tf_fused_bn supports TensorFlow "
                    f"{SUPPORTED[0]} to {SUPPORTED[-1]}: install one of those first."
                )
            return found
    return None


def required() -> importlib.metadata.Distribution:
    return installed() or sys.exit("TensorFlow is not installed: run `pip install tensorflow`.")


def requirement() -> str:
    found = installed()
    return f"{found.name}=={minor(found.version)}.*" if found else ANY_SUPPORTED


if __name__ == "__main__":
    print(requirement())
