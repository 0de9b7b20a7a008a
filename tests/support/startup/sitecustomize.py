"""Python runs this before its program. It calls the alteration that `process.altered` has named."""

import os
import pkgutil
import sys
import traceback

is_relay = any(word.endswith("relay_process.py") for word in sys.orig_argv)
if name := os.environ.get("TEST_ALTER_RELAY" if is_relay else "TEST_ALTER_KEEPER"):
    try:
        pkgutil.resolve_name(name)()
    except Exception:  # noqa: BLE001 - Python would go on, and the test might pass for no reason
        traceback.print_exc()
        os._exit(os.EX_CONFIG)
