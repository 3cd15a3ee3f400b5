"""Tests against the real broker. As a package, they share one and stop it when they are done."""
