"""Ways to cut an input into reads. They depend on the input alone, so a find replays."""

import random
import zlib
from itertools import pairwise


def rng_for(data):
    return random.Random(zlib.crc32(data))


def cut_at(items, cuts):
    return [items[start:end] for start, end in pairwise([0, *sorted(cuts), len(items)]) if start < end]


def at_random(items, rng, most=12):
    return cut_at(items, rng.choices(range(len(items) + 1), k=rng.randint(1, most)))
