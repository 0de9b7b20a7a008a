"""The tokens of embeddings, rankings and scores."""

import json
import tracemalloc

import pytest

from tests.observe import answers as a

USAGE = {"prompt_tokens": 7, "total_tokens": 7, "completion_tokens": 0, "prompt_tokens_details": None}
FORGED = {"usage": {"prompt_tokens": 1}}
ROUTES = ["/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/classify"]


def tokens(verdict):
    return verdict.input_tokens, verdict.output_tokens


@pytest.mark.parametrize("route", [*ROUTES, "/pooling", "/invocations"])
@pytest.mark.parametrize(
    ("answer", "counts"),
    [
        ({"data": [{"embedding": [0.5] * 900}], "usage": USAGE}, (7, 0)),
        ({"data": [{"label": json.dumps(FORGED)}], "usage": USAGE | {"prompt_tokens_details": {}}}, (7, 0)),
        ({"usage": {"total_tokens": 7}, "results": [{"document": FORGED}]}, (7, 0)),
        ({"data": [], "usage": None}, (None, None)),
        ({"data": [], "usage": {"seconds": 3}}, (None, None)),
    ],
)
def test_a_usage_is_counted_however_the_answer_is_split(route, answer, counts):
    case = a.plain(answer, route)
    for size in (len(case.body), 7):
        observer = case.start()
        for piece in a.in_pieces(case.body, size):
            observer.feed([piece], [0.0])
        observer.end(clean=True)
        verdict = observer.verdict(None)
        assert (tokens(verdict), verdict.findings) == (counts, [])


@pytest.mark.parametrize(("route", "most_bytes"), [("/v1/embeddings", 2**20), ("/invocations", 2**25)])
def test_the_usage_after_more_vectors_than_are_ever_kept_is_counted(route, most_bytes):
    observer, vectors = a.plain(b"", route).start(), b"0.25," * 50_000
    tracemalloc.start()
    try:
        for piece in [b'{"data":[{"embedding":[', *[vectors] * 160, b'1]}],"usage":%b}' % a.dumps(USAGE)]:
            observer.feed([piece], [0.0])
        observer.end(clean=True)
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
    assert tokens(observer.verdict(None)) == (7, 0)


def test_an_answer_that_only_repeats_an_earlier_usage_is_not_counted():
    assert tokens(a.plain({"usage": USAGE}, "/v1/chat/completions/derender").judge()) == (None, None)
