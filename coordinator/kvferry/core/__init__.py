"""The coordinator's logic."""
