"""The parent process. It holds the ports and the worker's processes, while relays come and go.

It uses the standard library alone, and imports all of its own code at its start: its release may be deleted.
"""
