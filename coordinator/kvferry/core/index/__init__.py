"""Which blocks a tier holds, in which pages, and which are evicted next."""
