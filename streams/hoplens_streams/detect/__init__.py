"""Baselines, burn rates and incidents."""
