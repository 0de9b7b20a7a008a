"""The shortcuts must give what h11 alone gives, for good and for damaged responses."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.recorder import CHUNKED_HEAD as HEAD
from tests.support.recorder import by_attempt, by_h11

LOOKALIKES = st.sampled_from(
    [b"\r\n", b"\r", b"\n", b"0", b"1", b"5", b"a", b"0\r\n\r\n", b"1\r\nx\r\n", b";"]
)
ANY_PAYLOADS = st.lists(LOOKALIKES | st.just(b"[DONE]"), min_size=1, max_size=8).map(b"".join)
PAYLOADS = ANY_PAYLOADS | ANY_PAYLOADS.map(lambda start: start + b"\n\n")
SIZE_LINES = st.sampled_from([b"%x"] * 6 + [b"%X", b"0%x", b"%x;a=b", b"%x "])
CHUNKS = st.builds(lambda line, data: line % len(data) + b"\r\n" + data + b"\r\n", SIZE_LINES, PAYLOADS)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.lists(st.one_of(CHUNKS, CHUNKS.map(bytes), LOOKALIKES) | CHUNKS.map(bytes), max_size=6), st.data())
def test_the_chunk_shortcuts_agree_with_h11(pieces, data):
    pieces = [HEAD, *pieces, b"0\r\n\r\n"]
    whole = b"".join(pieces)
    cuts = sorted(data.draw(st.sets(st.integers(len(HEAD) - 4, len(whole)))))
    assert by_attempt(pieces) == by_h11(whole)
    assert by_attempt(whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == by_h11(whole)


LENGTHS = st.sampled_from([b"0", b"3", b"5", b"05", b"12", b"5, 5", b"5 ", b"-1", b"987654321012345"])
FIELDS = st.one_of(
    st.builds(
        lambda name, length: name + length,
        st.sampled_from([b"content-length: "] * 4 + [b"Content-Length: ", b"CONTENT-LENGTH:", b"x-length: "]),
        LENGTHS,
    ),
    st.sampled_from(
        [
            b"transfer-encoding: chunked",
            b"content-type: text/event-stream",
            b"content-encoding: gzip",
            b"connection: content-length",
            b"x-request-id: theirs",
            b" folded",
            b"\n",
        ]
    ),
)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.sampled_from([b"200 OK"] * 5 + [b"204 No Content", b"100 Continue", b"500 Oh"]),
    st.lists(FIELDS, max_size=3),
    st.lists(PAYLOADS, max_size=3),
    st.booleans(),
)
def test_remembered_heads_and_counted_bodies_agree_with_h11(status, fields, body, together):
    head = b"\r\n".join([b"HTTP/1.1 " + status, *fields, b"\r\n"])
    whole = head + b"".join(body)
    assert by_attempt([whole] if together else [head, *body]) == by_h11(whole)
