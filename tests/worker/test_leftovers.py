"""No process of an old worker runs beside a new one."""

import json
import signal
import subprocess
from pathlib import Path

import psutil

from tests.support import alterations
from tests.support.blocking import admin, complete, launched, launches, state
from tests.support.process import STUB, is_alive, managed
from tests.support.waiting import eventually

STUBBORN = f"""
(trap '' TERM; exec sleep 601) &
(trap '' TERM; setsid env -i sleep 602 &)
sh -c 'kill -STOP $$' &
(true &)
exec {STUB} --uds "$0"
"""


def test_stubborn_children_are_gone_and_reaped_before_the_next_start(socket_dir):
    with managed(socket_dir, STUBBORN, STOP_TIMEOUT="200ms") as tailrace:
        tailrace.wait_ready()
        family = eventually(lambda: len(found := tailrace.worker_processes()) == 4 and found)
        eventually(lambda: psutil.STATUS_STOPPED in [process.status() for process in family])
        launched(tailrace).kill()
        state(tailrace, "backoff")
        # A zombie would count as running.
        assert not [process for process in family if process.is_running()]
        tailrace.wait_ready(count=2)
        parent = psutil.Process(tailrace.pid)
        eventually(lambda: all(map(is_alive, parent.children())))
    assert not list(socket_dir.glob("tailrace-*/*"))


def test_the_next_start_clears_what_a_killed_tailrace_left_and_spares_a_reused_pid(socket_dir):
    settings = {"STOP_TIMEOUT": "200ms", "WORKER_URL": f"unix:{socket_dir}/w.sock"}
    with managed(socket_dir, STUBBORN, **settings) as old, subprocess.Popen(["sleep", "60"]) as innocent:
        try:
            old.wait_ready()
            family = eventually(lambda: len(found := old.worker_processes()) == 4 and found)
            [path] = socket_dir.glob("tailrace-*/*/processes.json")
            eventually(
                lambda: {p.pid for p in family} <= dict(json.loads(path.read_text())["processes"]).keys()
            )
            # A relay that outlived its keeper would stop the worker.
            (relay := old.relay).suspend()
            old.send_signal(signal.SIGKILL)
            relay.kill()
            old.wait()
            assert is_alive(launched(old))
            record = json.loads(path.read_text())
            started = int(Path(f"/proc/{innocent.pid}/stat").read_text().split()[21])
            # The worker is left to be found by its mark, as if it were younger than the record.
            others = [entry for entry in record["processes"] if entry[0] != launched(old).pid]
            path.write_text(json.dumps(record | {"processes": [*others, [innocent.pid, started - 1]]}))

            with managed(socket_dir, START_ATTEMPTS=1, **settings) as new:
                assert state(new, "stopping")["reason"] == "leftovers"
                launched(new)
                assert not any(map(is_alive, family))
                new.wait_ready()
                assert complete(new) == " t0 t1"
            assert innocent.poll() is None
            assert not path.parent.exists()
        finally:
            innocent.kill()


def test_a_process_that_will_not_die_blocks_until_it_goes_or_an_operator_resumes(socket_dir):
    script = f'sleep 60 & exec {STUB} --uds "$0"'
    faults = {
        "alter_keeper": alterations.immortal_processes,
        "alter_relay": alterations.short_wait_for_a_kill,
    }
    with managed(socket_dir, script, **faults, STOP_TIMEOUT="100ms") as tailrace:
        for life in (1, 2):
            tailrace.wait_ready(count=life)
            [child] = launched(tailrace, life).children()
            (socket_dir / f"immortal-{child.pid}").touch()
            launched(tailrace, life).kill()
            assert str(child.pid) in state(tailrace, "blocked", life)["evidence"]
            status, body = admin(tailrace, "/readyz")
            assert (status, "blocked" in body, launches(tailrace)) == (503, True, life)
            if life == 1:
                (socket_dir / f"immortal-{child.pid}").unlink()
        assert admin(tailrace, "/resume", "POST")[0] < 300
        launched(tailrace, 3)
        child.kill()
        tailrace.wait_ready(count=3)
        eventually(lambda: not child.is_running())
