"""The plugin that runs inside vLLM, to report a stream's token ids and to resume from them.

It is copied there as `tailrace_plugin`, so it imports nothing else of tailrace, and suits Python 3.10.
"""
