import os
from pathlib import Path

import pytest

from tests.support import needs
from tests.system.container import booted
from tests.system.manual import commands

_INSTALL_STAND_IN = """
install -D -m 755 tests/system/stand_in_vllm.py /opt/vllm/bin/vllm
install -m 644 tests/support/stub_worker.py /opt/vllm/bin/
"""
_RESET = """
systemctl stop tailrace.socket tailrace.service 'tailrace@*' 'tailrace-attached@*' 'vllm*'
rm -rf /etc/tailrace/* /run/systemd/system/*.service.d /var/lib/tailrace/.cache
install -m 600 systemd/tailrace.env /etc/tailrace/
systemctl daemon-reload
systemctl reset-failed
"""


# First, because xdist reads the group marks in this same hook.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.xdist_group("systemd"))


@pytest.fixture(scope="session")
def installed():
    root = os.environ.get("TEST_SYSTEMD_ROOT")
    if not root or not Path(root, "wheels").is_dir():
        needs.missing(
            "a container root (run tests/system/prepare-root FOLDER, and set TEST_SYSTEMD_ROOT to it)"
        )
    needs.root("for systemd-nspawn")
    with booted(root) as container:
        container.append("/etc/pip.conf", "[global]", "no-index = true", "find-links = /wheels")
        for block in [*commands("1. Install tailrace"), _INSTALL_STAND_IN, commands("3. Start it")[0]]:
            container.run(block)
        yield container


@pytest.fixture
def host(installed):
    """The units are installed, and none runs."""
    cursor = installed.run("journalctl --lines=0 --show-cursor --quiet").rpartition(" ")[2]
    yield installed
    print(installed.run(f"journalctl --after-cursor='{cursor}' --lines=80"))
    installed.run(_RESET)
