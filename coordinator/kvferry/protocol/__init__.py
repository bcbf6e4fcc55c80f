"""What the processes say to each other: messages, KV specs, keys and the protocol's version."""
