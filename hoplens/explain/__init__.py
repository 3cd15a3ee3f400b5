"""The story of one incident or request. The report tells the same stories, from the same parts."""

from hoplens.explain.text import explain, headline

__all__ = ["explain", "headline"]
