"""A real nginx, without root."""

import contextlib
import signal
import subprocess

from tests.support.needs import program
from tests.support.waiting import eventually

MAIN = """
daemon off;
{processes}
pid nginx.pid;
events {{ worker_connections 768; }}  # as in Debian
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    {http}
}}
"""
BALANCER = """
    upstream replicas {{ {servers} }}
    server {{
        listen {address};
        location / {{ proxy_pass http://replicas; {directives} }}
    }}
"""


@contextlib.contextmanager
def running(directory, http, *, reloadable=False):
    """Runs nginx in `directory`, with `http` in its http block. It listens once the block is entered."""
    binary, config, pid = program("nginx", "NGINX"), directory / "nginx.conf", directory / "nginx.pid"
    # Root's workers would otherwise be nobody's, who cannot reach the tests' sockets.
    processes = "user root;" if reloadable else "master_process off;"
    config.write_text(MAIN.format(http=http, processes=processes))
    # nginx writes its pid once it listens, and leaves the file behind when it is killed.
    pid.unlink(missing_ok=True)
    with subprocess.Popen([binary, "-p", directory, "-c", config, "-e", "stderr"]) as process:
        try:
            eventually(lambda: pid.exists() or process.poll() is not None, "nginx to start")
            assert pid.exists(), "nginx exited: see its stderr"
            yield
        finally:
            process.send_signal(signal.SIGTERM if reloadable else signal.SIGKILL)


def balancer(address, servers, directives=""):
    """An http block for `running`. `servers` are the arguments of each `server` line of the upstream."""
    lines = " ".join(f"server {server};" for server in servers)
    return BALANCER.format(servers=lines, address=address, directives=directives)


@contextlib.asynccontextmanager
async def nginx(directory, servers, directives=""):
    """A `balancer` on a Unix socket. Yields the address to call."""
    address = f"unix:{directory}/nginx.sock"
    with running(directory, balancer(address, servers, directives)):
        yield address
