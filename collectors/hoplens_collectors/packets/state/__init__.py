"""The structs that the engine keeps its state in."""
