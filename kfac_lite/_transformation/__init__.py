"""What every optimizer shares: its arguments, its state, `init` and `update`."""
