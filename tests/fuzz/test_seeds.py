"""Replays the fuzz targets' seeds, without atheris."""

import pytest

from tests.fuzz import chunks, events


@pytest.mark.parametrize("seed", events.SEEDS, ids=range(len(events.SEEDS)))
def test_a_stream_has_one_verdict_however_it_is_read(seed):
    events.check(seed)


@pytest.mark.parametrize("seed", chunks.SEEDS, ids=range(len(chunks.SEEDS)))
def test_a_response_reads_as_it_does_in_h11(seed):
    chunks.check(seed)
