"""The `BaseManager`, its wire and its event loop."""
