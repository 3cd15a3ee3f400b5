"""The enrich stage: what a request's node was doing."""
