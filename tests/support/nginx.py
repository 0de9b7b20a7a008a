"""A real nginx in front of some addresses, without root."""

import contextlib
import subprocess

from tests.support.needs import program
from tests.support.waiting import until

CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    upstream replicas {{ {servers} }}
    server {{
        listen unix:{socket};
        location / {{ proxy_pass http://replicas; {directives} }}
    }}
}}
"""


@contextlib.asynccontextmanager
async def nginx(directory, servers, directives=""):
    """Yields the address to call. `servers` are the arguments of each `server` line of the upstream."""
    binary = program("nginx", "NGINX")
    socket, config = directory / "nginx.sock", directory / "nginx.conf"
    lines = " ".join(f"server {server};" for server in servers)
    config.write_text(CONFIG.format(servers=lines, socket=socket, directives=directives))
    with subprocess.Popen([binary, "-p", directory, "-c", config, "-e", "stderr"]) as process:
        try:
            # nginx writes its pid once it listens.
            await until((directory / "nginx.pid").exists, "nginx to start")
            yield f"unix:{socket}"
        finally:
            process.kill()
