"""Keeping packet headers, and cutting slices of them for incidents."""
