"""Flows: the table, its timers, and TCP."""
