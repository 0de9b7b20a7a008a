"""A real nginx that runs the shipped file, with settings and a default site like Debian's."""

import contextlib
import re

from tests.support import nginx
from tests.support.process import ROOT
from tests.support.wire import reserved_address

SHIPPED = (ROOT / "deploy/nginx/tailrace.conf").read_text()
VLLM_KEY = "only-for-vllm"
HTTP = """
    sendfile on;
    tcp_nopush on;
    types { text/html html; }
    default_type application/octet-stream;
    gzip on;
    gzip_types *;
    include tailrace.conf;
    server { listen ADDRESS default_server; server_name _; return 418; }
"""


def edited(old, new, text=SHIPPED):
    assert text.count(old) == 1
    return text.replace(old, new)


def _uncommented(name):
    block = re.search(rf"(?is)# {name},.*?\n( *# set .*?) *# End of {name}", SHIPPED)[1]
    return edited(block, block.replace("# ", ""))


def with_cors():
    return _uncommented("CORS")


def with_placeholders():
    return _uncommented("keys")


def with_keys(text=SHIPPED, vllm=VLLM_KEY, **keys):
    """The keys block filled in. `keys` are by caller."""
    lines = [f'set $tailrace_vllm_key "{vllm}";'] if vllm else []
    lines += [
        f'if ($tailrace_key = "{key}") {{ set $tailrace_caller {name}; }}' for name, key in keys.items()
    ]
    return edited("# End of keys", "\n".join(lines), text)


def at_most_once():
    two_servers = re.sub(r"(?m)^    server .* backup;.*$", "", SHIPPED)
    return edited("error http_503 non_idempotent", "http_503 non_idempotent", two_servers)


@contextlib.asynccontextmanager
async def site(directory, instances, text=SHIPPED, **options):
    """Yields the address to call. An instance that is None or left out is down."""
    address, left = f"unix:{directory}/nginx.sock", list(instances)
    with contextlib.ExitStack() as stack:

        def next_server(_):
            given = left.pop(0) if left else None
            return f"    server {given or stack.enter_context(reserved_address())}"

        text = re.sub(r"(?m)^    server \S+:\d+", next_server, text)
        text, listens = re.subn(r"(?m)(^    listen \S+;\n)+", f"    listen {address};\n", text)
        assert (left, listens) == ([], 1)
        (directory / "tailrace.conf").write_text(text)
        with nginx.running(directory, HTTP.replace("ADDRESS", address), **options):
            yield address
