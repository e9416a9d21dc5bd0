"""How models mark their thoughts and calls, and how a model's own way is found. No I/O."""

from worker.text.families.detection import OUTPUT_FORMATS, find_family
from worker.text.families.family import Family

__all__ = ["OUTPUT_FORMATS", "Family", "find_family"]
