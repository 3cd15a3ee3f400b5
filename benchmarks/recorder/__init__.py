"""Records the captures in tests/recordings, each with its clients' own timings. See docs/accuracy.md."""
