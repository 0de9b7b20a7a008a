"""How a command fails."""

NOT_DONE = 1
BAD_USAGE = 2
INTERRUPTED = 130


class CommandError(Exception):
    """Its lines are kept apart, so that a line break within one is known to be someone else's."""

    def __init__(self, *lines: str, status: int = NOT_DONE) -> None:
        super().__init__(" ".join(lines))
        self.lines = lines
        self.status = status


class NoAnswerError(CommandError):
    """It may pass, as after a reload."""


class GoneError(NoAnswerError):
    """Nothing listens."""
