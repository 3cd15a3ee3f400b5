"""The sessions stage: who each client is, from the pattern of its requests."""
