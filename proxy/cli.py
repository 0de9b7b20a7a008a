"""Parses arguments and prints."""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence
from importlib.metadata import version

from proxy.service import serve
from proxy.settings import SettingsError, describe, load_settings, warnings_about


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tailrace",
        description="A sidecar between nginx and one vLLM worker: it relays streams untouched "
        "and keeps the worker up.",
        epilog="Settings are TAILRACE_* environment variables; `tailrace config` lists them. "
        "To start: TAILRACE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct tailrace",
    )
    parser.add_argument("--version", action="version", version=f"tailrace {version('tailrace')}")
    parser.set_defaults(run=_serve, command=[])
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    serving = commands.add_parser(
        "serve", help="run the sidecar (the default)", usage="tailrace serve [-- COMMAND ...]"
    )
    serving.add_argument(
        "command", nargs="*", metavar="COMMAND", help="starts the worker, in place of TAILRACE_WORKER_COMMAND"
    )

    config = commands.add_parser("config", help="print every setting, its value and its meaning")
    config.set_defaults(run=_config)
    return parser


def _serve(arguments: argparse.Namespace) -> int:
    settings = load_settings(os.environ, arguments.command)
    settings.require_model()
    return serve(settings, warnings_about(os.environ, settings))


def _config(arguments: argparse.Namespace) -> int:
    settings = load_settings(os.environ)
    for setting in describe(os.environ):
        print(f"{setting.name}={setting.value}" + ("  # default" if setting.is_default else ""))
        print(textwrap.fill(setting.meaning, 100, initial_indent="    # ", subsequent_indent="    # "))
    for warning in warnings_about(os.environ, settings):
        print(f"tailrace: {warning}", file=sys.stderr)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # As in `tailrace config | head`. Python would report the pipe again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except SettingsError as error:
        print(textwrap.indent(str(error), "tailrace: "), file=sys.stderr)
        return 2
    return status
