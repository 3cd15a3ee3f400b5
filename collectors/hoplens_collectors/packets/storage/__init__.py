"""Storage protocols. Their decoders have the same `step` as those in `app`."""
