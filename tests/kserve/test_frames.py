"""Where our GOAWAY goes among a server's frames."""

from proxy.kserve.bridge import GOAWAY, Frames


def frame(kind, flags=0, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags, 0, 0, 0, 1]) + payload


SETTINGS = frame(4)
HEADER_BLOCK = frame(1, 0, b"one") + frame(9, 0, b"two") + frame(9, 4, b"three")
DATA = frame(0, 1, GOAWAY * 16)


def passed_on(stream, retired_at, chunk_bytes):
    frames = Frames()

    def through(data):
        return b"".join(
            frames.pass_on(data[at : at + chunk_bytes]) for at in range(0, len(data), chunk_bytes)
        )

    return through(stream[:retired_at]) + frames.go_away() + through(stream[retired_at:])


def test_the_goaway_takes_the_first_legal_place_for_any_split():
    stream, places = b"", []
    for whole in (SETTINGS, HEADER_BLOCK, DATA, frame(1, 5, b"trailers"), frame(0, 1)):
        stream += whole
        places.append(len(stream))
    for retired_at in range(len(stream) + 1):
        place = min(place for place in places if place >= retired_at)
        for chunk_bytes in (1, 7, len(stream)):
            assert passed_on(stream, retired_at, chunk_bytes) == stream[:place] + GOAWAY + stream[place:]


def test_no_goaway_follows_the_servers_own():
    stream = SETTINGS + frame(7, 0, bytes(8)) + DATA
    for retired_at in range(len(SETTINGS) + 1, len(stream) + 1):
        assert passed_on(stream, retired_at, 1) == stream
