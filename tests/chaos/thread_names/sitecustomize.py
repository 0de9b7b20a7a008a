"""Makes a process write its threads' names on SIGUSR1.

From outside, a leaked thread looks the same as one of asyncio's growing pool.
"""

import os
import signal
import threading
from pathlib import Path


def write_names(*_):
    draft = Path(os.environ["TMPDIR"], "threads.new")
    draft.write_text("\n".join(thread.name for thread in threading.enumerate()))
    draft.replace(draft.with_suffix(""))


signal.signal(signal.SIGUSR1, write_names)
