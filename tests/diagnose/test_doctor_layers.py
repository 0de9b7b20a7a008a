"""Live streams through real layers."""

import pytest

from tests.diagnose.targets import Worker, doctor, nginx_before, report, serving
from tests.support.process import TailraceProcess

PACE_S = 0.008
CORRECT = "proxy_buffering off; proxy_http_version 1.1;"


def findings(target):
    return [finding["name"] for finding in target["findings"]]


def test_default_nginx_is_named_with_its_cure_and_the_cure_works():
    with (
        serving(Worker(PACE_S)) as worker,
        nginx_before(worker, CORRECT) as correct,
        nginx_before(correct) as default,
    ):
        status, (outer, inner), culprit = report(default, correct)
    assert (status, findings(outer), findings(inner)) == (1, ["burst_delivery"], [])
    assert inner["delivery"]["pattern"] == "streaming"
    assert culprit["url"] == default
    assert "proxy_buffering off;" in culprit["cure"]


def test_lumps_show_the_size_of_the_buffer():
    buffers = "proxy_http_version 1.0; proxy_buffer_size 4k; proxy_buffers 8 4k;"
    with serving(Worker(PACE_S, tokens=96, padding=300)) as worker, nginx_before(worker, buffers) as url:
        _, [target], culprit = report(url)
    assert target["delivery"]["pattern"] == "lumps"
    assert target["delivery"]["lump_bytes"] == pytest.approx(4096, rel=0.05)
    assert "Add the URLs behind it" in culprit["fault"]


def test_gzip_in_nginx_is_named():
    gzip = "gzip on; gzip_types text/event-stream;"
    with serving(Worker(PACE_S)) as worker, nginx_before(worker, gzip) as url:
        status, (outer, inner), culprit = report(url, worker)
    assert (status, findings(outer), findings(inner)) == (1, ["compressed_stream", "burst_delivery"], [])
    assert outer["outcome"] == "completed"
    assert culprit["url"] == url
    assert "gzip off;" in culprit["cure"]


def test_a_worker_that_blocks_its_loop_is_named_and_not_the_nginx_before_it():
    with serving(Worker(PACE_S, blocks=True)) as worker, nginx_before(worker, CORRECT) as url:
        status, targets, culprit = report(url, worker)
    assert [target["delivery"]["pattern"] for target in targets] == ["one_lump", "one_lump"]
    assert (status, culprit["url"]) == (1, worker)
    assert "event loop" in culprit["cure"]


def test_a_fast_worker_is_not_blamed():
    with serving(Worker()) as url:
        status, out, err = doctor(url)
    assert status == 0
    assert "the worker is just fast" in out
    assert "timing a stream" in err


def test_one_url_tells_which_side_of_tailrace_held_the_stream():
    worker = Worker(PACE_S)
    with serving(worker) as worker_url, TailraceProcess(WORKER_URL=worker_url) as tailrace:
        tailrace.wait_ready()
        # The inner nginx obeys X-Accel-Buffering and removes it, so the outer one buffers.
        with nginx_before(tailrace.url) as inner, nginx_before(inner) as url:
            _, [between], outside = report(url)
            worker.blocks = True
            _, [late], inside = report(url)
    assert (between["delivery"]["held_by"], late["delivery"]["held_by"]) == ("between", "worker")
    assert "proxy_buffering off;" in outside["cure"]
    assert "event loop" in inside["cure"]
