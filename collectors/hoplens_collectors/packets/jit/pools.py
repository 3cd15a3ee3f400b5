"""Tables used as pools of rows, and hash indexes over them."""

from hoplens_collectors.packets.jit.octets import zero
from hoplens_collectors.packets.jit.structs import Int32, Struct, Table, accessor, row_bytes
from hoplens_schemas.jit import kernel

NONE = 0


class Entry(Struct):
    """What every pooled struct starts with."""

    index: Int32
    """Its own row, or NONE while it is free."""
    chain: Int32
    """The next row in its hash bucket, or in the free list."""
    hash: int


class Bucket(Struct):
    first: Int32


entry_at = accessor(Entry, exact=False)
bucket_at = accessor(Bucket)


@kernel
def take(pool: Table) -> int:
    """A zeroed row, or NONE if the pool is full. Used rows come first, so that untouched memory stays so."""
    index = pool.free
    if index != NONE:
        pool.free = entry_at(pool, index).chain
        zero(row_bytes(pool, index))
    elif pool.count < pool.capacity:
        index = pool.count
        pool.count += 1
    else:
        return NONE
    pool.live += 1
    entry_at(pool, index).index = index
    return index


@kernel
def give_back(pool: Table, index: int) -> None:
    entry = entry_at(pool, index)
    entry.index = NONE
    entry.chain = pool.free
    pool.free = index
    pool.live -= 1


@kernel
def bucket_for(buckets: Table, hash: int) -> Bucket:
    """The `count` of buckets in use is a power of two."""
    return bucket_at(buckets, hash & (buckets.count - 1))


@kernel
def first_with(buckets: Table, hash: int) -> int:
    return bucket_for(buckets, hash).first


@kernel
def insert(buckets: Table, pool: Table, index: int, hash: int) -> None:
    entry_at(pool, index).hash = hash
    if 4 * pool.live <= buckets.count or buckets.count == buckets.capacity:
        _link(buckets, entry_at(pool, index))
        return
    # Buckets grow with the rows, since a table no larger than it need be stays in the CPU's cache.
    buckets.count *= 2
    for bucket in range(buckets.count):
        bucket_at(buckets, bucket).first = NONE
    for row in range(1, pool.count):
        entry = entry_at(pool, row)
        if entry.index != NONE and entry.hash != 0:
            _link(buckets, entry)


@kernel
def _link(buckets: Table, entry: Entry) -> None:
    bucket = bucket_for(buckets, entry.hash)
    entry.chain = bucket.first
    bucket.first = entry.index


@kernel
def unindex(buckets: Table, pool: Table, index: int) -> None:
    entry = entry_at(pool, index)
    bucket = bucket_for(buckets, entry.hash)
    if bucket.first == index:
        bucket.first = entry.chain
    else:
        before = entry_at(pool, bucket.first)
        while before.chain != index and before.chain != NONE:
            before = entry_at(pool, before.chain)
        before.chain = entry.chain


@kernel
def remove(buckets: Table, pool: Table, index: int) -> None:
    unindex(buckets, pool, index)
    give_back(pool, index)
