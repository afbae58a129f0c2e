# Compiled by mypyc.
"""Builds dicts and sets from a peer's keys, and refuses keys that were chosen to make that slow.

Python randomises the hashes of text and bytes only. Numbers, UUIDs, instants and tuples of them hash the same in
every process, so a sender can pick keys that all search one long run of a hash table, and filling it then takes
quadratic time. The hashes need not even be equal. So before a table is built, its insertions are rehearsed here,
slot by slot as CPython will make them, with a budget that no ordinary keys come near.
"""

from typing import Any, Final

from mypy_extensions import i64

MAX_COLLISIONS: Final = 16  # different keys with one hash, in one dict or set
MAX_JUMPS: Final = 40  # to another part of the table, on average for a key. Evenly spaced numbers take up to 16

_DICT_RUN: Final = 1  # slots in a row that CPython looks at before it jumps
_SET_RUN: Final = 10
_LOW_59_BITS: Final = (1 << 59) - 1


def checked_dict(pairs: list[Any]) -> dict[Any, Any]:
    """`dict(pairs)`, or ValueError if their keys collide."""
    if len(pairs) > MAX_COLLISIONS:
        check_dict_keys([pair[0] for pair in pairs])
    return dict(pairs)


def checked_members(members: list[Any]) -> dict[Any, None]:
    """A dict of `members` from which a set or frozenset is quickly made, or ValueError if they collide."""
    check_dict_keys(members)
    distinct = dict.fromkeys(members)
    # A set that is made from a dict sizes its table once, so there is only one table to rehearse.
    slots: i64 = 8
    while slots <= 2 * len(distinct):
        slots *= 2
    if len(distinct) > MAX_COLLISIONS:
        keys = list(distinct)
        _rehearse(keys, [hash(key) for key in keys], slots, _SET_RUN)
    return distinct


def check_growing_set(members: list[Any]) -> None:
    """ValueError if they collide in a set to which they are added one by one."""
    hashes = [hash(member) for member in members]
    # It grows by up to four times, so any of these sizes may be one that it has.
    slots: i64 = 32
    while slots <= 8 * len(members):
        _rehearse(members, hashes, slots, _SET_RUN)
        slots *= 2


def check_dict_keys(keys: list[Any]) -> None:
    """ValueError if they collide in a dict."""
    if len(keys) <= MAX_COLLISIONS or all(type(key) is str for key in keys):
        return
    hashes = [hash(key) for key in keys]
    # A dict doubles when it is two thirds full, and inserts its keys again in their order.
    slots: i64 = 32
    while _rehearse(keys, hashes, slots, _DICT_RUN) is None:
        slots *= 2
    # One that starts with text also grows, early, at its first key of another type.
    while type(keys[0]) is str and slots <= 3 * len(keys) + 8:
        slots *= 2
        _rehearse(keys, hashes, slots, _DICT_RUN)


def _rehearse(keys: list[Any], hashes: list[int], slots: i64, run: i64) -> list[int] | None:
    """Insert the keys in a table of this size until it is two thirds full. Gives it if they all went in."""
    table = [-1] * slots  # indexes into `keys`
    mask = slots - 1
    free = slots * 2 // 3
    budget: i64 = MAX_JUMPS * MAX_COLLISIONS
    for index in range(len(keys)):
        own: i64 = hashes[index]
        budget += MAX_JUMPS
        perturb = own
        start = at = own & mask
        alike: set[int] | None = None
        while (other := table[at]) >= 0:
            other_hash: i64 = hashes[other]
            if other_hash == own:
                if keys[other] == keys[index]:
                    break
                alike = alike or set()
                alike.add(other)
                if len(alike) == MAX_COLLISIONS:
                    raise ValueError(f"more than {MAX_COLLISIONS} keys of a dict or set have the same hash")
            at += 1
            if at - start == run or start + run > slots:
                budget -= 1
                if budget < 0:
                    raise ValueError("the keys of a dict or set collide too often")
                perturb = perturb >> 5 & _LOW_59_BITS  # CPython's is unsigned
                start = at = (start * 5 + perturb + 1) & mask
        else:
            if not free:
                return None
            free -= 1
            table[at] = index
    return table
