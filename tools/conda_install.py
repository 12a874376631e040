"""Installs conda-forge packages: `conda_install.py PREFIX SPEC...`."""

import asyncio
import os
import sys

import rattler


async def _install(prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(sys.argv[1], sys.argv[2:]))
    # Rattler's threads outlive the call, and can crash an interpreter that is shutting down.
    os._exit(0)
