"""Collects JSON log lines from a pipe, in a thread."""

import json
import threading


def matches(line, fields):
    return all(key in line and line[key] == value for key, value in fields.items())


class LogReader:
    """Reads `stream` to its end. A line that is no JSON object is kept as `event="not_json"`."""

    def __init__(self, stream):
        self.lines = []
        self.ended = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._read, args=(stream,), name="log-reader", daemon=True)
        self._thread.start()

    def _read(self, stream):
        with stream:
            for raw in stream:
                try:
                    line = json.loads(raw)
                except ValueError:
                    line = None
                if not isinstance(line, dict):
                    line = {"event": "not_json", "text": raw.decode(errors="replace").rstrip("\n")}
                with self._changed:
                    self.lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self.ended = True
            self._changed.notify_all()

    def find(self, **fields):
        return [line for line in self.lines if matches(line, fields)]

    def wait(self, timeout, count=1, **fields):
        """The `count`th line that has these fields, earlier lines included."""
        with self._changed:
            self._changed.wait_for(lambda: self.ended or len(self.find(**fields)) >= count, timeout)
        found = self.find(**fields)
        if len(found) < count:
            why = "the log ended" if self.ended else f"{timeout} s passed"
            raise AssertionError(f"{why} with {len(found)} of {count} lines like {fields}:\n{self.tail()}")
        return found[count - 1]

    def tail(self):
        return "\n".join(json.dumps(line) for line in self.lines[-30:])

    def join(self, timeout=5):
        self._thread.join(timeout)
