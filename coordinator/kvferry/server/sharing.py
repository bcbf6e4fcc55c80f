"""Which replicas share entries, and why two that serve one model do not."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from kvferry.core.models import Models
from kvferry.core.replicas import ReplicaGroup
from kvferry.protocol.status import Difference

_MAX_DIFFERENCES = 64
_MAX_SETTINGS_SHOWN = 20


def identity_of(replica: ReplicaGroup) -> str:
    if replica.geometry is None:
        return ""
    return hashlib.sha256(replica.namespace_digest + msgspec.msgpack.encode(replica.settings)).hexdigest()[:12]


def differences(
    replicas: Sequence[ReplicaGroup], identities: Mapping[ReplicaGroup, str], models: Models
) -> Iterator[Difference]:
    """Compares one replica of each identity with the first that has a name in common with it, and is the same part."""
    first_by_name: dict[tuple[str, str], ReplicaGroup] = {}
    distinct = {identities[replica]: replica for replica in reversed(replicas) if identities[replica]}
    for replica in list(reversed(distinct.values()))[:_MAX_DIFFERENCES]:
        names = [(name, replica.part) for name in (*models.aliases_of(replica.spec.model), replica.spec.model)]
        if name := next(filter(first_by_name.__contains__, names), None):
            first = first_by_name[name]
            yield Difference(name[0], (first.label, replica.label), _differing_settings(first, replica))
        first_by_name = dict.fromkeys(names, replica) | first_by_name


def _differing_settings(first: ReplicaGroup, second: ReplicaGroup) -> dict[str, tuple[str, str]]:
    """An engine's own settings come first, because a layout that differs is mostly the result of one of them."""
    ours, theirs = dict(first.settings), dict(second.settings)
    if first.namespace_digest != second.namespace_digest:
        for settings, replica in (ours, first), (theirs, second):
            assert replica.geometry
            for name, value in [*replica.spec.terms(replica.geometry).items(), ("layout", replica.geometry.layout)]:
                settings.setdefault(name, str(value))
    pairs = [(name, (ours.get(name, "unset"), theirs.get(name, "unset"))) for name in ours | theirs]
    return dict([(name, values) for name, values in pairs if values[0] != values[1]][:_MAX_SETTINGS_SHOWN])
