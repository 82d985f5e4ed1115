"""Stacks, pads and shares out matrices over devices. Nothing here changes a result."""
