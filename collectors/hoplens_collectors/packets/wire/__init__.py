"""Decoding a frame down to its innermost TCP or UDP header."""
