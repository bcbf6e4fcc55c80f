"""The logic by which several hosts form one cache. `kvferry.tiers.peers` has the sockets and threads under it.

| File | Job |
| --- | --- |
| `fleet.py` | Puts the parts together, and answers other hosts' calls |
| `ports.py` | What this package needs from the directory and the network |
| `tier.py` | The peer tier: counts and reads blocks that other hosts have |
| `search.py` | Finds which hosts have a prompt |
| `survey.py` | The same, for layers that keep only some blocks of a prompt |
| `holders.py` | Calls to other hosts, and which of them are silent |
| `hints.py` | Which keys the directory is told about, and when |
| `lending.py` | The holder's side of a read: pins under a lease |
| `membership.py` | Polls the directory, and keeps the roster of hosts |
| `clear_table.py` | The fleet's clears, as every host remembers them |
| `clears.py` | Applies other hosts' clears, and sees this host's through |
| `handoffs.py` | Handoffs whose producer and consumer are on different hosts |
"""
