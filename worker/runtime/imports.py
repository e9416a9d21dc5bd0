"""Imports that are large enough for their time to matter."""

import gc
import importlib
from types import ModuleType


def import_quickly(name: str) -> ModuleType:
    """Nearly all that an import makes is kept, so looking for garbage meanwhile is a waste."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.enable()
