"""The arguments of the commands that use the admin port. The keeper loads this, so it imports no more."""

import argparse
from collections.abc import Callable

_FINDING = "The instance is found by --admin or TAILRACE_ADMIN_LISTEN, and is sent TAILRACE_ADMIN_TOKEN."
_ID_HELP = "a request's id or its answer's; put -- before one that starts with a dash"


def add_admin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--admin", metavar="ADDRESS", help="the instance's admin address (default: TAILRACE_ADMIN_LISTEN)"
    )


def add_admin_commands(
    add_parser: Callable[..., argparse.ArgumentParser], run: Callable[[argparse.Namespace], int]
) -> None:
    def add(name: str, summary: str, description: str, done: str) -> argparse.ArgumentParser:
        parser = add_parser(
            name,
            help=summary,
            description=description,
            epilog=f"{_FINDING} Exit status: 0 if {done}, 1 if not or if no instance answers, "
            "2 for bad usage.",
        )
        add_admin_flag(parser)
        parser.set_defaults(run=run, action=name)
        return parser

    status = add(
        "status",
        "show what a running instance is doing",
        "Shows the state, slots, callers, GPUs, live requests and latest failures on one screen. "
        "Into a pipe, it prints every row in full.",
        "the instance answers, whatever its state",
    )
    status.add_argument("--watch", action="store_true", help="show it anew each second, until Ctrl-C")
    status.add_argument("--json", action="store_true", help="print one JSON object, or one each second")

    show = add(
        "show",
        "tell what happened to a request",
        "Finds a request, live or ended, and shows its caller, timeline and sampling parameters, "
        "the cause and fix of what went wrong, and its capture.",
        "it was found",
    )
    show.add_argument("id", metavar="ID", help=_ID_HELP)
    show.add_argument("--json", action="store_true", help="print one JSON object")

    cancel = add(
        "cancel",
        "end a live request, or all of a caller's",
        "Ends the live request with this id, or all of a caller's. Clients choose their ids: if several "
        "callers use one, nothing is ended until --client says whose request is meant.",
        "a request was ended",
    )
    cancel.add_argument("id", nargs="?", metavar="ID", help=_ID_HELP)
    cancel.add_argument("--client", metavar="NAME", help="a caller, as `tailrace status` names it")

    add(
        "drain",
        "take no new requests, and wait for the open ones",
        "Takes the instance out of service until `tailrace resume`, and waits for its open requests, "
        "for at most its DRAIN_TIMEOUT. The worker keeps running. Ctrl-C ends only the waiting.",
        "it is drained",
    )

    resume = add(
        "resume",
        "take requests again after a drain",
        "Ends a drain. A blocked worker, such as one whose GPU is lost, is started only if you agree.",
        "the drain is lifted and the worker is not blocked",
    )
    resume.add_argument("--force", action="store_true", help="start a blocked worker without asking")

    add(
        "restart",
        "drain, replace the worker, and wait until it is ready",
        "Lets the open requests end, replaces the worker, and waits until the new one is ready. "
        "Ctrl-C ends only the waiting.",
        "the new worker is ready",
    )
