"""hoplens: where each inference request spent its time."""
