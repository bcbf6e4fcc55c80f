"""`kvferry run`: a coordinator, its ranks and a verified workload."""
