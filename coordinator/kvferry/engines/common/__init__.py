"""What the adapters share: weight identity, options, supported releases and a blocking cache."""
