"""Inference engines and other applications."""
