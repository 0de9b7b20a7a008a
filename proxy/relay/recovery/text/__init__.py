"""Continues plain chat and completions from their text, on a worker without the plugin."""
