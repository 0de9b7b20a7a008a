"""The chunk shortcuts must give what h11 alone gives, for good and for damaged responses."""

import h11
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.relay.response_reader import ResponseReader
from proxy.relay.upstream import Upstream, frame

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


class Recorder:
    def __init__(self):
        self.body, self.written, self.ending = b"", HEAD, None

    def on_head(self, head):
        pass

    def on_body(self, payload):
        self.body += payload
        self.written += frame(payload)

    def write_chunk(self, chunk):
        self.written += chunk

    def on_relayed(self, payloads, times):
        self.body += b"".join(payloads)

    def on_end(self, trailers):
        self.ending = self.ending or "end"

    def on_break(self):
        self.ending = self.ending or "break"


def by_h11(data):
    connection = h11.Connection(h11.CLIENT)
    connection.send(h11.Request(method="GET", target="/", headers=[("Host", "h")]))
    connection.receive_data(data)
    connection.receive_data(b"")
    body = b""
    try:
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            body += event.data if isinstance(event, h11.Data) else b""
    except h11.RemoteProtocolError:
        return body, "break"
    return body, "end"


def by_upstream(reads):
    recorder = Recorder()
    upstream = Upstream(recorder, ResponseReader("POST", upgrade=False))
    upstream.open_express_lane(recorder.write_chunk)
    for data in filter(None, reads):
        if not recorder.ending:
            upstream.get_buffer(-1)[: len(data)] = data
            upstream.buffer_updated(len(data))
    if not recorder.ending:
        upstream.eof_received()
    assert by_h11(recorder.written + b"0\r\n\r\n") == (recorder.body, "end")
    return recorder.body, recorder.ending


LOOKALIKES = st.sampled_from(
    [b"\r\n", b"\r", b"\n", b"0", b"1", b"5", b"a", b"0\r\n\r\n", b"1\r\nx\r\n", b";"]
)
PAYLOADS = st.lists(LOOKALIKES, min_size=1, max_size=8).map(b"".join)
SIZE_LINES = st.sampled_from([b"%x"] * 6 + [b"%X", b"0%x", b"%x;a=b", b"%x "])
CHUNKS = st.builds(lambda line, data: line % len(data) + b"\r\n" + data + b"\r\n", SIZE_LINES, PAYLOADS)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(st.lists(st.one_of(CHUNKS, CHUNKS.map(bytes), LOOKALIKES) | CHUNKS.map(bytes), max_size=6), st.data())
def test_the_shortcuts_agree_with_h11(pieces, data):
    pieces = [HEAD, *pieces, b"0\r\n\r\n"]
    whole = b"".join(pieces)
    cuts = sorted(data.draw(st.sets(st.integers(len(HEAD) - 4, len(whole)))))
    assert by_upstream(pieces) == by_h11(whole)
    assert by_upstream(whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == by_h11(whole)
