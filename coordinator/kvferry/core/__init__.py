"""The coordinator's logic. `core.py` puts the parts together, and docs/architecture.md follows a store through them.

Six rules hold throughout:

1. The core has no clock, socket, thread, file or randomness. An event is a call of one of its methods: a request from
   a connection, a tier's completion, or the passing of time. Its effects are answers to requests and tier operations.
2. Each lifecycle has named states, one table that owns it, and a diagram in its module's docstring.
3. There is one timer queue. A waiter queues on the thing that it needs, and is woken only when that changes.
4. The work for one event is bounded. A long job is cut into steps, and requests are answered between them.
5. A bad request is an error for its caller. Any other exception is a broken invariant, and ends the process.
6. Order comes from epochs and sequence numbers that the core hands out.
"""
