"""The match stage: one request from every tap's view of it."""
