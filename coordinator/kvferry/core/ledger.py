"""Who holds how much of each limited resource."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import NewType

from kvferry.protocol.keys import NO_TENANT
from kvferry.protocol.status import Account, Snapshot

Token = NewType("Token", int)


@dataclass(slots=True)
class _Reservation:
    owner: str
    amounts: dict[str, int]
    tenant: int
    quarantined: bool = False


class Ledger:
    """Charges reservations against ceilings that are fixed at the start.

    Tokens are never reused, so a stale one changes nothing. Every operation but `snapshot` takes the same time
    however many reservations and tenants there are. It is for one thread at a time.
    """

    def __init__(self, ceilings: Mapping[str, int]) -> None:
        self._accounts: dict[str, Account] = {}
        self._held: dict[str, dict[int, int]] = {}  # By pool and tenant. A tenant that holds nothing has no entry.
        self._reservations: dict[Token, _Reservation] = {}
        self._tokens = count(1)
        for pool, ceiling in ceilings.items():
            self.add_pool(pool, ceiling)

    def add_pool(self, pool: str, ceiling: int) -> None:
        if pool in self._accounts:
            raise ValueError(f"the ceiling of {pool!r} is already fixed")
        self._accounts[pool] = Account(int(ceiling), free=int(ceiling))
        self._held[pool] = {}

    def free(self, pool: str) -> int:
        return self._accounts[pool].free

    def held(self, pool: str) -> int:
        """All that is not free."""
        return self._accounts[pool].ceiling - self._accounts[pool].free

    def held_by(self, pool: str, tenant: int) -> int:
        """What is reserved, cached or quarantined for a tenant."""
        return self._held[pool].get(tenant, 0)

    def restore(self, pool: str, cached: Mapping[int, int]) -> None:
        """Charge an empty pool with the data that it had before this ledger began, by tenant."""
        account, total = self._accounts[pool], sum(cached.values())
        if self.held(pool) or total > account.free:
            raise ValueError(f"cannot restore {total} to {pool!r}, which has {account.free} of {account.ceiling} free")
        account.free, account.cached, self._held[pool] = account.free - total, total, dict(cached)

    def reserve(self, owner: str, amounts: Mapping[str, int], tenant: int = NO_TENANT) -> Token | None:
        """Take from several pools at once, or from none if any is short."""
        for pool, amount in amounts.items():
            if pool not in self._accounts or amount < 0:
                raise ValueError(f"cannot reserve {amount} from {pool!r}; the pools are {', '.join(self._accounts)}")
        if any(amount > self._accounts[pool].free for pool, amount in amounts.items()):
            return None
        for pool, amount in amounts.items():
            self._accounts[pool].free -= amount
            self._accounts[pool].reserved += amount
            self._charge(pool, tenant, int(amount))
        token = Token(next(self._tokens))
        self._reservations[token] = _Reservation(owner, {pool: int(amount) for pool, amount in amounts.items()}, tenant)
        return token

    def release(self, token: Token, *, drained: bool = True) -> bool:
        """End a reservation. If its work has not drained, it stays charged until `confirm_drained`.

        False if the token is stale or already in quarantine.
        """
        return self._move(token, "reserved", "free" if drained else "quarantined")

    def confirm_drained(self, token: Token) -> bool:
        """Free a quarantined reservation. False for any other token."""
        return self._move(token, "quarantined", "free")

    def keep(self, token: Token) -> bool:
        """End a reservation whose memory now holds cached data. It stays charged until `evict`."""
        return self._move(token, "reserved", "cached")

    def evict(self, pool: str, amount: int, tenant: int = NO_TENANT) -> None:
        account = self._accounts[pool]
        if not 0 <= amount <= account.cached:
            raise ValueError(f"cannot evict {amount} from {pool!r}, which has {account.cached} cached")
        account.cached -= amount
        account.free += amount
        self._charge(pool, tenant, -amount)

    def snapshot(self) -> Snapshot:
        held: dict[bool, dict[str, Counter[str]]] = {False: {}, True: {}}
        for reservation in self._reservations.values():
            held[reservation.quarantined].setdefault(reservation.owner, Counter()).update(reservation.amounts)
        owners, quarantine = ({owner: dict(sums) for owner, sums in held[side].items()} for side in (False, True))
        return Snapshot({pool: replace(account) for pool, account in self._accounts.items()}, owners, quarantine)

    def _charge(self, pool: str, tenant: int, amount: int) -> None:
        held = self._held[pool]
        if total := held.get(tenant, 0) + amount:
            held[tenant] = total
        else:
            held.pop(tenant, None)

    def _move(self, token: Token, source: str, target: str) -> bool:
        reservation = self._reservations.get(token)
        if reservation is None or reservation.quarantined != (source == "quarantined"):
            return False
        for pool, amount in reservation.amounts.items():
            account = self._accounts[pool]
            setattr(account, source, getattr(account, source) - amount)
            setattr(account, target, getattr(account, target) + amount)
            if target == "free":
                self._charge(pool, reservation.tenant, -amount)
        if target == "quarantined":
            reservation.quarantined = True
        else:
            del self._reservations[token]
        return True
