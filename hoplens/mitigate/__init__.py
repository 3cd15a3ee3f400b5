"""Acting on incidents, within the limits of a policy."""
