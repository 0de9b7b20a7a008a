"""Where a relay starts. The keeper runs this file, with the descriptor of their link as its argument."""

import asyncio
import os
import signal
import socket
import sys
from importlib.util import find_spec
from pathlib import Path

import structlog
import uvloop

# It must be this installation's code, even where the interpreter would find another `proxy`, or none.
if not (found := find_spec("proxy")) or found.origin != str(Path(__file__).with_name("__init__.py")):
    sys.path.insert(0, str(Path(__file__).parents[1]))

from proxy.handover.link import KeeperLink, refuse
from proxy.keeper.program import split_environ
from proxy.report.log import Log, log_loop_error
from proxy.runtime.process import collect_garbage_seldom, fill_closed_streams, keep_large_bodies_off_the_heap
from proxy.service import Service
from proxy.settings import Configuration, SettingsError

log = structlog.get_logger()


def serve(link_descriptor: int) -> int:
    """The service's own exit status goes to the keeper in a message, so this one only marks a crash."""
    fill_closed_streams()
    keep_large_bodies_off_the_heap()
    connected = socket.socket(fileno=link_descriptor)
    try:
        configuration = Configuration.read(*split_environ(os.environ))
    except SettingsError as error:
        refuse(connected, str(error))
        return 0

    async def main(process_log: Log) -> None:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(log_loop_error)
        link = KeeperLink(connected)
        # The keeper started us with the signals that stop it blocked, and the other two stay so.
        loop.add_signal_handler(signal.SIGTERM, link.channel.send, "renew")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        collect_garbage_seldom()
        await Service(configuration, process_log, link).run()

    with Log(configuration.settings, sys.stdout.fileno()) as process_log:
        try:
            uvloop.run(main(process_log))
        except Exception:
            log.exception("internal_error")
            return os.EX_SOFTWARE
    return 0


if __name__ == "__main__":
    sys.exit(serve(int(sys.argv[1])))
