"""Where the `tailrace` command starts. Each subcommand imports its own code, and no other's."""

import argparse
import io
import json
import os
import shlex
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from proxy.console.arguments import (
    INTERRUPTED,
    CommandError,
    add_admin_commands,
    add_admin_flag,
    admin_address,
)
from proxy.console.terminal import printable
from proxy.report.log_writer import write_to_stderr
from proxy.runtime.process import fill_closed_streams
from proxy.runtime.values import show_command


class _PrintVersion(argparse.Action):
    """Looks the version up only when asked, which would cost the keeper memory and each start time."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"tailrace {version('tailrace')}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tailrace",
        description="A sidecar between nginx and one vLLM worker: it relays streams untouched "
        "and keeps the worker up.",
        epilog="Settings are TAILRACE_* environment variables; `tailrace config` lists them. "
        "To start: TAILRACE_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct tailrace",
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    parser.set_defaults(run=_serve, command=[])
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    serving = commands.add_parser(
        "serve", help="run the sidecar (the default)", usage="tailrace serve [-- COMMAND ...]"
    )
    serving.add_argument(
        "command", nargs="*", metavar="COMMAND", help="starts the worker, in place of TAILRACE_WORKER_COMMAND"
    )

    add_admin_commands(commands.add_parser, _use_admin_port)

    reloading = commands.add_parser(
        "reload",
        help="change settings or upgrade, with the model loaded and streams open",
        description="Starts a new relay from this installation, with the running settings and the changes "
        "named. The old relay finishes its requests, and the worker is not restarted.",
        epilog="Exit status: 0 if the new relay serves, 1 if it did not come up or no tailrace was found, "
        "2 for a setting that is bad or needs a restart.",
    )
    reloading.add_argument(
        "changes", nargs="*", metavar="NAME=VALUE", help="as in MAX_INFLIGHT=64; NAME= restores the default"
    )
    reloading.add_argument(
        "--environment",
        action="store_true",
        help="take this command's environment in place of the running one",
    )
    add_admin_flag(reloading)
    reloading.set_defaults(run=_reload)

    checking = commands.add_parser(
        "check",
        help="judge a saved response",
        description="Judges a saved response: a raw HTTP capture, the output of `curl -i`, or a bare "
        "SSE or JSON body.",
        epilog="Exit status: 0 for a completed answer with no finding, 1 for any other, 2 for a file that "
        "cannot be read.",
    )
    checking.add_argument("file", metavar="FILE", help="the response, or - for stdin")
    checking.add_argument(
        "--request", metavar="FILE", help="the raw request or its JSON body, which some rules need"
    )
    checking.add_argument("--json", action="store_true", help="print one JSON object")
    checking.set_defaults(run=_check)

    doctor = commands.add_parser(
        "doctor",
        help="probe live endpoints and name the layer that breaks the stream",
        description="Times a stream from each OpenAI-compatible URL and checks its conformance. "
        "The key comes from OPENAI_API_KEY.",
        epilog="Exit status: 0 if all is sound, 1 for a fault, 2 if a URL cannot be examined.",
    )
    doctor.add_argument(
        "urls", nargs="+", metavar="URL", help="from the outside in: nginx, tailrace, the worker"
    )
    doctor.add_argument("--model", metavar="M", help="the model to ask (default: the first that is listed)")
    doctor.add_argument("--json", action="store_true", help="print one JSON object")
    doctor.set_defaults(run=_doctor)

    plugin = commands.add_parser(
        "plugin",
        help="write the plugin that lets an attached vLLM continue any stream",
        description="Writes the plugin into DIR, which is made if need be. Start vLLM with DIR on its "
        "PYTHONPATH. A worker that tailrace starts itself gets the plugin without this.",
    )
    plugin.add_argument("folder", metavar="DIR", help="a folder that vLLM's user can read")
    plugin.set_defaults(run=_plugin)

    config = commands.add_parser("config", help="print every setting as this shell has it, with its meaning")
    config.set_defaults(run=_config)
    return parser


def _refuse(why: str, status: int = 2) -> int:
    write_to_stderr(textwrap.indent(why, "tailrace: "))
    return status


def _print_for_a_person(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(text)


def _serve(arguments: argparse.Namespace) -> int:
    from proxy.keeper.program import Program
    from proxy.keeper_process import keep

    end = keep(Program.of_this_installation(os.environ, arguments.command))
    return _refuse(end.message, end.status) if end.message else end.status


def _use_admin_port(arguments: argparse.Namespace) -> int:
    try:
        from proxy.console.commands import run

        run(arguments)
    except CommandError as error:
        sys.stdout.flush()
        return _refuse("\n".join(map(printable, error.lines)), error.status)
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _reload(arguments: argparse.Namespace) -> int:
    import asyncio

    from proxy.console.reload import read_changes, reload
    from proxy.settings import SettingsError

    whole = os.environ if arguments.environment else None
    keeper_pid = os.environ.get("MAINPID") if whole and not arguments.admin else None
    try:
        admin, changes = admin_address(arguments.admin, os.environ), read_changes(arguments.changes)
        _print_for_a_person("\n".join(asyncio.run(reload(admin, keeper_pid, whole, changes))))
    except SettingsError as error:
        return _refuse(str(error))
    except CommandError as error:
        return _refuse(str(error), error.status)
    except KeyboardInterrupt:
        return _refuse("The reload may still go through. /status shows the settings that run.", 130)
    return 0


def _check(arguments: argparse.Namespace) -> int:
    from proxy.diagnose import explain
    from proxy.diagnose.check import check
    from proxy.diagnose.forms import UnreadableError

    try:
        checked = check(arguments.file, arguments.request, os.environ)
    except UnreadableError as error:
        return _refuse(printable(str(error)))
    except KeyboardInterrupt:
        return 130
    if arguments.json:
        note = {"note": checked.paste_note} if checked.paste_note else {}
        print(json.dumps(explain.as_object(checked.verdict) | note))
    else:
        _print_for_a_person(explain.as_text(checked.verdict, checked.notes))
    return explain.exit_status(checked.verdict)


def _doctor(arguments: argparse.Namespace) -> int:
    import uvloop

    from proxy.diagnose import doctor_report
    from proxy.diagnose.doctor import examine, leave_out

    key = os.environ.get("OPENAI_API_KEY", "").strip() or None
    if key and not (key.isascii() and key.isprintable()):
        return _refuse("OPENAI_API_KEY has a line break or another odd character. Copy the key again.")

    def say(progress: str) -> None:
        print(printable(progress), file=sys.stderr)

    try:
        targets = uvloop.run(examine(arguments.urls, arguments.model, key, say))
    except KeyboardInterrupt:
        return 130
    leave_out(targets, os.environ)
    if arguments.json:
        print(json.dumps(doctor_report.as_object(targets)))
    else:
        _print_for_a_person(doctor_report.as_text(targets))
    return max(target.exit_status for target in targets)


def _plugin(arguments: argparse.Namespace) -> int:
    from proxy.worker.plugin import write_plugin

    if not arguments.folder:
        return _refuse("DIR is empty. Name a folder, as in `tailrace plugin /opt/tailrace/plugin`.")
    folder = Path(arguments.folder).absolute()
    try:
        write_plugin(folder)
    except OSError as error:
        why = f"Cannot write the plugin into {folder}: {error.strerror}. Name another folder."
        return _refuse(printable(why), 1)
    print(printable(f"Wrote the plugin. Start vLLM with PYTHONPATH={shlex.quote(str(folder))}"))
    return 0


def _config(arguments: argparse.Namespace) -> int:
    from proxy.settings import SettingsError, describe, load_settings, warnings_about

    try:
        settings = load_settings(os.environ)
    except SettingsError as error:
        return _refuse(str(error))
    for setting in describe(os.environ):
        print(f"{setting.name}={setting.value}" + ("  # default" if setting.is_default else ""))
        print(textwrap.fill(setting.meaning, 100, initial_indent="    # ", subsequent_indent="    # "))
    for warning in warnings_about(os.environ, settings):
        print(f"tailrace: {warning}", file=sys.stderr)
    sys.stdout.flush()
    # `tailrace config >/dev/null` checks the settings, and is silent if they are sound.
    if not os.path.samestat(os.fstat(1), Path(os.devnull).stat()):
        print(
            "tailrace: These are this shell's settings. For those of a running server, "
            'see "settings" in `tailrace status --json`.',
            file=sys.stderr,
        )
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    fill_closed_streams()
    parser = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    if arguments.run is _reload and not any(word.startswith("-") for word in unknown):
        arguments.changes += unknown  # argparse stops taking them at the first flag
    elif unknown:
        # These are the worker's flags when the `--` was forgotten, and argparse would quote their keys.
        flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        parser.error(f"unrecognized arguments: {' '.join(flags) or show_command(unknown)}")
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # As in `tailrace config | head`. Python would report the pipe again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
