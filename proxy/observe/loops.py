"""Finds a loop at the end of a text."""

MAX_UNIT_CHARACTERS = 256
_MIN_REPEATS = 8
FOUND_CHARACTERS = 256
"""A loop that has run this far is a finding."""
STOPPED_CHARACTERS = 4096
"""STOP_LOOPS ends a stream whose loop has run this far."""
_PROBE_CHARACTERS = 32


def ends_in_loop(text: str, characters: int) -> bool:
    """Whether at least that much of its end is one short unit, over and over."""
    size = len(text)
    if size < characters:
        return False
    # A unit's length is a distance at which the text's last characters come again. Prose has none.
    probe, earliest = text[-_PROBE_CHARACTERS:], max(0, size - _PROBE_CHARACTERS - MAX_UNIT_CHARACTERS)
    end = size - 1
    while (at := text.rfind(probe, earliest, end)) >= 0:
        unit = size - _PROBE_CHARACTERS - at
        run = max(characters, unit * _MIN_REPEATS)
        if run <= size and text.endswith(text[size - run : size - unit]):
            return True
        end = at + _PROBE_CHARACTERS - 1
    return False
