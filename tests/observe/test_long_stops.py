"""A long stop string is found as a short one is, and does not lengthen the search for the others."""

from hypothesis import given
from hypothesis import strategies as st

from proxy.observe.asked import STOP_END_CHARACTERS
from tests.observe.answers import chat, delta, names

RUNS = st.builds(lambda letter, times: letter * times, st.sampled_from("ab"), st.integers(1, 50))
TEXTS = st.lists(RUNS, min_size=1, max_size=3).map("".join)


@given(st.lists(TEXTS, min_size=1, max_size=4), st.lists(TEXTS, min_size=1, max_size=8))
def test_the_finding_is_at_the_event_that_completes_a_stop_string(stops, pieces):
    verdict = chat(*(delta(content=piece) for piece in pieces), stop=stops).judge()
    said = ["".join(pieces[: count + 1]) for count in range(len(pieces))]
    leaks = [event for event, text in enumerate(said, 2) if any(stop in text for stop in stops)]
    assert [found.event for found in verdict.findings if found.rule.name == "stop_leaked"] == leaks[:1]


def test_only_recent_text_is_searched_beside_a_long_stop_string():
    searched = []

    class Watched(str):
        """Notes the length of every text that is searched, through the copies that are made of it."""

        __slots__ = ()

        def __add__(self, other):
            return Watched(str(self) + other)

        def __getitem__(self, part):
            return Watched(str(self)[part])

        def __contains__(self, sought):
            searched.append(len(self))
            return sought in str(self)

    case = chat(stop=[*(f"<{number}>" for number in range(63)), "z" * 15_000], tools=[{}])
    observer = case.start()
    observer.feed([case.body], [0.0])
    choice = observer.stream.reader._choices[0]
    choice._tail = Watched("a" * 15_000)
    choice.add("word")
    assert max(searched) == len("word") + STOP_END_CHARACTERS


def test_the_longest_stop_string_is_found_across_events():
    pieces = [delta(content="z" * 1000)] * 15
    assert names(chat(*pieces, stop=["<a>", "z" * 15_000]).judge()) == {"stop_leaked"}
    assert not names(chat(*pieces, stop=["<a>", "y" + "z" * 14_999]).judge())
