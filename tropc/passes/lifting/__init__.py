"""Recognise tropical layers in graphs of ordinary operations. docs/lifting.md says how."""

from tropc.passes.lifting.rewrite import lift

__all__ = ["lift"]
