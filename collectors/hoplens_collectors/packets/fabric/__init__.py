"""The fabric: microbursts, RoCEv2 and pause frames."""
