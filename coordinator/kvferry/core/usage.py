"""Counts lookups and hits by model and by tenant, in a bounded number of rows.

A row lasts as long as the process, so its counts only rise. Whoever has no row is counted among the others.
"""

from dataclasses import dataclass

from kvferry.core.index.index import Index
from kvferry.core.index.quotas import NamedTenants
from kvferry.core.ledger import Ledger
from kvferry.protocol.keys import NO_TENANT

_MODEL_ROWS = 64
_FIRST_TENANTS = 32  # So many tenants without a name get a row as they come.
_LARGE_TENANTS = 32  # So many more get one when they hold this share of the host pool.
_LARGE_SHARE = 1 / 32


@dataclass(slots=True)
class Hits:
    lookup_blocks: int = 0
    hit_blocks: int = 0


class UsageTable:
    def __init__(self, ledger: Ledger, index: Index, named: NamedTenants) -> None:
        self.named = named
        self.models: dict[str, Hits] = {}
        self.tenants = {tenant: Hits() for tenant in (*named, NO_TENANT)}
        self.other_models, self.other_tenants = Hits(), Hits()
        self._ledger, self._index = ledger, index

    def note(self, model: str, tenant: int, lookup_blocks: int = 0, hit_blocks: int = 0) -> None:
        """Count a lookup. Without any blocks, it only gives the model and the tenant their rows if it can."""
        if model not in self.models and len(self.models) < _MODEL_ROWS:
            self.models[model] = Hits()
        if tenant not in self.tenants and self._has_row_for(tenant):
            self.tenants[tenant] = Hits()
        for hits in self.models.get(model, self.other_models), self.tenants.get(tenant, self.other_tenants):
            hits.lookup_blocks += lookup_blocks
            hits.hit_blocks += hit_blocks

    def _has_row_for(self, tenant: int) -> bool:
        is_large = self._ledger.held_by(self._index.tier, tenant) >= self._index.capacity * _LARGE_SHARE
        return len(self.tenants) - len(self.named) - 1 < _FIRST_TENANTS + _LARGE_TENANTS * is_large
