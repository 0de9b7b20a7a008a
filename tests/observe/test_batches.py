"""The relay shows the observer its chunks in batches, which take a shortcut of their own."""

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.observe.asked import read_request
from proxy.observe.observer import Answer, Observer, Policy
from tests.support.streams import CHAT, chat_events, request_body

ROLE, TEXT, *END = chat_events(["@"])
FRAGMENTS = [b"a", b"\\", b'\\"', b'"', b'","', b'"\n,"', b"\\n", b"\n", "水".encode(), b"\xff", b"\\ud83d"]
TEXTS = st.one_of(
    st.just(b"word"), st.just(b"x"), st.lists(st.sampled_from(FRAGMENTS), max_size=3).map(b"".join)
)


def judge(batches):
    gaps = []
    asked = read_request(CHAT, "", request_body())
    observer = Observer(Policy(on_gaps=gaps.extend), asked, Answer(200, True))
    for batch in batches:
        observer.feed(*zip(*batch, strict=True))
    observer.end(clean=True)
    return observer.verdict(None, 0), gaps


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TEXTS, st.sampled_from([1, 2, 2, 40])), min_size=2, max_size=6), st.booleans())
def test_a_batch_gives_what_its_events_give_one_by_one(texts, finished):
    now = 1
    middle = [(TEXT.replace(b"@", text), now := now + gap) for text, gap in texts]
    start, end = [(ROLE, 0), (TEXT, 1)], [(event, now) for event in END if finished]
    one_by_one = judge([timed] for timed in start + middle + end)
    assert judge(filter(None, [start, middle, end])) == one_by_one


def test_an_event_cut_across_a_batchs_reads_is_timed_by_its_last_byte():
    start = [(ROLE, 0), (TEXT, 1)]
    middle = [(TEXT[:20], 2), (TEXT[20:] + TEXT, 9)]
    verdict, gaps = judge([start, middle])
    assert (gaps, verdict.max_gap_s) == ([8, 0], 8)
