"""Active probes. They run only when asked, and only against the targets that they are given."""
