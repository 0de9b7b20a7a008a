from proxy.observe.asked import Asked, read_request
from proxy.observe.observer import Answer, Observer, Policy


def outcome_of(asked, answer, *pieces):
    observer = Observer(Policy(), asked, answer)
    observer.feed(pieces, [0] * len(pieces))
    observer.end(clean=True)
    return observer.verdict(None).outcome


def test_a_body_cut_before_its_dialect_shows_is_truncated():
    assert outcome_of(Asked(), Answer(200, False), b'{"id":"x","choices":[{"') == "truncated"


def test_an_oversized_event_that_never_ends_finishes_nothing():
    asked = read_request("/v1/chat/completions", "", b'{"stream": true}')
    assert outcome_of(asked, Answer(200, True), b"data: ", *[b"x" * 2**20] * 17) == "truncated"
