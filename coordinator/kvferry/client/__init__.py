"""What programs use: `Client`, `Worker`, `Group`, `Admin` and owned buffers."""
