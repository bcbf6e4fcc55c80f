"""Works out the tree of runs from the disk's tables, with array operations and no Python step for each block."""

from dataclasses import dataclass

import numpy
from numpy.typing import NDArray

from kvferry.tiers.tables import ENTRY, Entries, Integers, Tables

Hashes = NDArray[numpy.uint64]

_MAX_SERIAL = 1 << 48  # No disk has written so many pages, so a higher serial is damage.
_MAX_RUN = 1024  # Blocks. A longer run would take too long to cut when it is first used.
_MIX = numpy.uint64(0x9E3779B97F4A7C15)
_NONE = -1


@dataclass
class Recovered:
    """The blocks on a disk, run after run. The runs are in the order in which they were last written to."""

    keys: NDArray[numpy.void]
    offsets: Integers
    checksums: NDArray[numpy.uint64]
    lengths: Integers  # Of each run, as are the next two.
    parents: Integers  # The position of the parent run, or -1.
    namespace_of: Integers  # A position in `namespaces`.
    namespaces: list[tuple[int, int, int]]  # The start of the digest, the model's tag, and the slot size.
    last_serial: int


def recover(tables: Tables) -> Recovered | None:
    """Read the tables, however they were filled. None if they are empty."""
    offsets, sizes, entries = _read_sound_entries(tables)
    if not len(entries):
        return None
    words = entries.view("<u8").reshape(len(entries), -1)  # The key and the parent are two words each.
    serials = entries["serial"].astype(numpy.int64)
    spaces = _hash(entries["namespace"], entries["model"], sizes.view(numpy.uint64))
    names = _hash(words[:, 0], words[:, 1], spaces)
    rows = _newest_by_name(names, serials)
    parent_names = _hash(words[:, 2], words[:, 3], spaces)
    parents = _positions(names[rows], parent_names[rows])
    serials = serials[rows]
    _break_cycles(parents, serials)

    heads, ranks = _divide_into_runs(parents)
    lengths = numpy.bincount(heads, minlength=len(rows))
    tails = numpy.flatnonzero(ranks == lengths[heads] - 1)
    firsts = heads[tails[numpy.argsort(serials[tails])]]
    lengths = lengths[firsts]
    run_of = numpy.empty(len(rows), numpy.int64)  # Set only for the first block of each run.
    run_of[firsts] = numpy.arange(len(firsts))
    order = numpy.empty(len(rows), numpy.int64)
    order[(numpy.cumsum(lengths) - lengths)[run_of[heads]] + ranks] = rows

    first_rows, first_parents = rows[firsts], parents[firsts]
    distinct = numpy.sort(spaces)
    distinct = distinct[numpy.append(True, distinct[1:] != distinct[:-1])]
    namespace_of = numpy.searchsorted(distinct, spaces[first_rows])
    examples = numpy.zeros(len(distinct), numpy.int64)
    examples[namespace_of] = first_rows
    columns = entries["namespace"], entries["model"], sizes
    return Recovered(
        keys=entries["key"][order],
        offsets=offsets[order],
        checksums=entries["checksum"][order],
        lengths=lengths,
        parents=numpy.where(first_parents == _NONE, _NONE, run_of[heads[first_parents]]),
        namespace_of=namespace_of,
        namespaces=list(zip(*(column[examples].tolist() for column in columns), strict=True)),
        last_serial=int(serials.max()),
    )


def _read_sound_entries(tables: Tables) -> tuple[Integers, Integers, Entries]:
    """The offsets, sizes and entries of the slots that overlap no lower one, and whose serials are believable."""
    chunks = [(offsets, size, entries) for size in tables.slot_sizes for offsets, entries in tables.read(size)]
    offsets = numpy.concatenate([numpy.zeros(0, numpy.int64), *(chunk[0] for chunk in chunks)])
    sizes = numpy.repeat(numpy.array([chunk[1] for chunk in chunks], numpy.int64), [len(chunk[0]) for chunk in chunks])
    entries = numpy.frombuffer(b"".join(chunk[2].data for chunk in chunks), ENTRY)
    sound = entries["serial"] < _MAX_SERIAL
    if len(tables.slot_sizes) > 1:
        order = numpy.flatnonzero(sound)
        order = order[numpy.argsort(offsets[order], kind="stable")]
        reached = numpy.maximum.accumulate((offsets + sizes)[order])
        sound[order[1:][offsets[order[1:]] < reached[:-1]]] = False
    if sound.all():
        return offsets, sizes, entries
    return offsets[sound], sizes[sound], entries.take(numpy.flatnonzero(sound))


def _hash(*columns: Hashes) -> Hashes:
    """Two blocks with one hash cost a block or a poor order of eviction. Pages are found by their whole keys."""
    hashes = numpy.zeros(len(columns[0]), numpy.uint64)
    for column in columns:
        hashes ^= column
        hashes *= _MIX
        hashes ^= hashes >> numpy.uint64(32)
    return hashes


def _newest_by_name(names: Hashes, serials: Integers) -> Integers:
    """The position of the newest entry with each name, in the order of the names."""
    rows = numpy.argsort(names)
    ordered = names[rows]
    repeats = ordered[1:] == ordered[:-1]
    tied = numpy.flatnonzero(numpy.append(repeats, False) | numpy.append(False, repeats))
    rows[tied] = rows[tied][numpy.lexsort((serials[rows[tied]], ordered[tied]))]
    return rows.compress(numpy.append(~repeats, True))


def _positions(ordered: Hashes, wanted: Hashes) -> Integers:
    """Where each of `wanted` is in `ordered`, or -1. Searching in order is several times as fast as at random."""
    order = numpy.argsort(wanted)
    wanted = wanted[order]
    found = numpy.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    positions = numpy.empty(len(wanted), numpy.int64)
    positions[order] = numpy.where(ordered[found] == wanted, found, _NONE)
    return positions


def _break_cycles(parents: Integers, serials: Integers) -> None:
    """Damage, or keys that were given out of order, can make a block its own ancestor. It could never be evicted."""
    backwards = (parents != _NONE) & (serials[parents] >= serials)  # Every cycle has such a link.
    if backwards.any():
        tops, _ = _climb(parents)
        parents[backwards & (parents[tops] != _NONE)] = _NONE


def _divide_into_runs(parents: Integers) -> tuple[Integers, Integers]:
    """For each block, the first block of its run, and its position in that run. A run ends where prompts fork."""
    children = numpy.bincount(parents + 1, minlength=len(parents) + 1)[parents + 1]
    heads, ranks = _climb(numpy.where(children == 1, parents, _NONE))
    if ranks.max() >= _MAX_RUN:
        lengths = numpy.bincount(heads, minlength=len(heads))
        places = (numpy.cumsum(lengths) - lengths)[heads] + ranks
        at_place = numpy.empty_like(places)
        at_place[places] = numpy.arange(len(places))
        ranks %= _MAX_RUN
        heads = at_place[places - ranks]
    return heads, ranks


def _climb(parents: Integers) -> tuple[Integers, Integers]:
    """Each node's root and its depth, by pointer jumping. A node on or below a cycle gets one on the cycle."""
    is_root = parents == _NONE
    tops, depths = numpy.where(is_root, numpy.arange(len(parents)), parents), (~is_root).astype(numpy.int64)
    for _ in range(len(parents).bit_length()):
        further = depths.take(tops)
        if not further.any():
            break
        depths += further
        tops = tops.take(tops)
    return tops, depths
