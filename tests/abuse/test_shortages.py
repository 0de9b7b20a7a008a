"""tailrace runs out of descriptors, or of a reader for its log."""

import time

import pytest

from tests.abuse.rig import SMALL, STREAM, heavy, read_answer, read_head, read_refusal, running
from tests.support import wire
from tests.support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("abuse"), pytest.mark.timeout(300)]

DESCRIPTORS = 200
ROOM = 52


@pytest.fixture
def cramped(rig):
    rig.limit_descriptors(DESCRIPTORS)
    return rig


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET /v1/mod", wire.get("/health"), b"\x00"],
    ids=["silent", "half a head", "kept alive", "lingering"],
)
def test_idle_connections_make_way_for_requests(cramped, sent):
    with cramped.under_load():
        for _ in range(2 * DESCRIPTORS):
            client = cramped.connect(sent)
            if sent == wire.get("/health"):
                assert read_answer(client)[0] == 200
        cramped.check_serves()


def test_idle_connections_to_the_admin_port_lock_nobody_out(cramped):
    with cramped.under_load():
        for _ in range(2 * DESCRIPTORS):
            cramped.connect(admin=True)
        assert cramped.ask(wire.get("/readyz"), admin=True)[0] == 200
        cramped.check_serves()


def test_new_clients_get_a_503_when_every_connection_is_busy(cramped):
    with cramped.under_load():
        for _ in range(ROOM - 2):
            with read_head(cramped.connect(STREAM)) as response:
                assert response.status == 200
        late = [cramped.connect(SMALL) for _ in range(DESCRIPTORS)]
        assert {read_refusal(client) for client in late} == {(503, "overloaded")}
        assert cramped.ask(wire.get("/readyz"), admin=True)[0] == 200


@heavy
def test_the_listener_and_the_worker_outlast_a_spell_with_no_descriptors():
    with running(WORKER_STALL_TIMEOUT=3) as rig, rig.under_load():
        early = rig.connect(wire.get("/health"))
        assert read_answer(early)[0] == 200
        rig.limit_descriptors(3)
        early.sendall(SMALL)
        assert read_refusal(early) == (503, "overloaded")
        rig.connect()
        time.sleep(4)  # longer than failed probes take to condemn a worker
        rig.limit_descriptors(DESCRIPTORS)


@heavy
def test_a_log_reader_that_stops_costs_only_lines():
    request = wire.get("/" + "p" * 300, [("User-Agent", "u" * 300), ("X-Team", "t" * 300)])
    with running(CLIENT_HEADER="X-Team") as rig:
        # The thread that reads the log needs this lock for each line.
        with rig.under_load(), rig.tailrace.log._changed:
            client = rig.connect()
            for _ in range(10_000):
                client.sendall(request)
                assert read_answer(client)[0] == 404
            assert rig.metric("log_dropped_total") > 0
            rig.check_serves()

        def logs_again():
            rig.ask(wire.get("/afterwards"))
            return rig.tailrace.log.find(path="/afterwards")

        eventually(logs_again, "the log to resume")
