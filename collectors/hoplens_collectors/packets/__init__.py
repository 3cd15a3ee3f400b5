"""The packet collector. Payload never leaves it."""
