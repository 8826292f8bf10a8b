"""Damaged versions of good input, for the tests that fuzz a reader."""

import copy

ODD_VALUES = (
    *(None, True, -1, 0.5, 1e308, 2**63, 2**80, [], {}, [None], [[]], [{"type": []}], {"type": {}}),
    *("", "/", "../..", "a\0b", "\ud83d", "\x1b]0;x\x07", "x" * 300, "9999-12-31T23:59:59-23:59"),
    *("0001-01-01T00:00:00+23:59", '{"a": 1e999}', "[" * 3000),
)


def damaged(rng, data):
    """`data` with a few bytes changed, dropped, added or repeated, or with its end cut off."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, size = rng.randrange(len(data) + 1), rng.choice((1, 1, 1, 4, 40))
        extremes = (b"\0" * size, b"\xff" * size, b"", data[at : at + size] * 2)
        data[at : at + size] = rng.choice((rng.randbytes(size), rng.randbytes(size), *extremes))
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.1 else data)


def reshaped(rng, value):
    """A JSON value with one of its parts replaced by an odd one."""
    value, places = copy.deepcopy(value), []

    def visit(node):
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            places.append((node, key))
            visit(node[key])

    visit(value)
    node, key = rng.choice(places)
    node[key] = rng.choice(ODD_VALUES)
    return value
