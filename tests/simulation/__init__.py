"""A seeded simulator that drives the real core with simulated time, connections, ranks, clients and tiers.

`episode.py` is the place to start. One seed is one episode, and always gives the same events in the same order.
"""
