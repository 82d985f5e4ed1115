"""The optimizer: its state, refresh schedule, step rules and transformations."""
