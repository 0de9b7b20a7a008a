"""A real nginx that runs the shipped file, with settings and a default site like Debian's."""

import contextlib
import re
import subprocess

from tests.support.needs import program
from tests.support.process import ROOT
from tests.support.waiting import until
from tests.support.wire import reserved_address

SHIPPED = (ROOT / "deploy/nginx/tailrace.conf").read_text()
MAIN = """
daemon off;
master_process off;
pid nginx.pid;
events { worker_connections 768; }
http {
    sendfile on;
    tcp_nopush on;
    types { text/html html; }
    default_type application/octet-stream;
    gzip on;
    gzip_types *;
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    include tailrace.conf;
    server { listen ADDRESS default_server; server_name _; return 418; }
}
"""


def edited(old, new, text=SHIPPED):
    assert text.count(old) == 1
    return text.replace(old, new)


def with_cors():
    block = re.search(r"# CORS,.*?\n(.*?) *# End of CORS", SHIPPED, re.DOTALL)[1]
    return edited(block, block.replace("# ", ""))


def at_most_once():
    two_servers = re.sub(r"(?m)^    server .* backup;.*$", "", SHIPPED)
    return edited("error http_503 non_idempotent", "http_503 non_idempotent", two_servers)


@contextlib.asynccontextmanager
async def site(directory, instances, text=SHIPPED):
    """Yields the address to call. An instance that is None or left out is down."""
    binary, address, left = program("nginx", "NGINX"), f"unix:{directory}/nginx.sock", list(instances)
    with contextlib.ExitStack() as stack:

        def next_server(_):
            given = left.pop(0) if left else None
            return f"    server {given or stack.enter_context(reserved_address())}"

        text = re.sub(r"(?m)^    server \S+:\d+", next_server, text)
        text, listens = re.subn(r"(?m)(^    listen \S+;\n)+", f"    listen {address};\n", text)
        assert (left, listens) == ([], 1)
        (directory / "tailrace.conf").write_text(text)
        (directory / "nginx.conf").write_text(MAIN.replace("ADDRESS", address))
        command = [binary, "-p", directory, "-c", directory / "nginx.conf", "-e", "stderr"]
        process = stack.enter_context(subprocess.Popen(command))
        stack.callback(process.kill)
        await until((directory / "nginx.pid").exists, "nginx to start")
        yield address
