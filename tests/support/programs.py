"""Finds the programs that some tests need and pip cannot install."""

import os
import shutil
from pathlib import Path

import pytest

_PREFIX = Path(__file__).parents[2] / ".programs"
INSTALLED_PROGRAMS = f"{_PREFIX}/ollama/bin{os.pathsep}{_PREFIX}/bin"


def require(program):
    """Return the program's path. Without it the test is skipped, or in CI fails."""
    if path := shutil.which(program, path=INSTALLED_PROGRAMS) or shutil.which(program):
        return path
    reason = f"{program} is missing: put it on PATH or run scripts/install-programs"
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
