"""The rendered lane: the worker builds the prompt and parses the model's raw output.

That is what makes the token budget exact, and lets an interrupted answer be continued.
"""

from worker.engine.lanes.rendered.lane import RenderedLane

__all__ = ["RenderedLane"]
