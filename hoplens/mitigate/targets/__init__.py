"""What actions are done to. Each module is one kind of target."""
