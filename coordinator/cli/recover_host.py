"""What `recover apply` and `recover undo` share: their options, their question and their exit codes."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from coordinator.cli.output import EXIT_CODES, complain, print_error, print_lines
from coordinator.cli.reading import command_line
from coordinator.cli.running import run_until_signal
from coordinator.config.settings import Settings
from coordinator.core.durations import parse_duration
from coordinator.core.errors import CoordinatorError, UsageError

if TYPE_CHECKING:
    from coordinator.recover.runner import Operator

_LONGEST_ANSWER = 4096  # A terminal's line.


def host_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add --dry-run, --yes and --wait."""
    dry_run = click.option("--dry-run", is_flag=True, help="Check and show everything, and change nothing.")
    yes = click.option("--yes", "-y", is_flag=True, help="Do not ask before the first step.")
    text = "How long to wait for other hosts before ending with exit code 3. Default: 15m."
    wait = click.option("--wait", default="15m", metavar="DURATION", help=text)
    return dry_run(yes(wait(function)))


def run_on_host(
    work: Callable[["Operator"], Awaitable[None]], settings: Settings, *, dry_run: bool, yes: bool, wait: str
) -> int:
    """Run `apply` or `undo`, report why it refused or waits, and return the exit code."""
    from coordinator.recover.apply import RefusedError
    from coordinator.recover.peers import NoRestoreNeededError
    from coordinator.recover.procedure import WaitingError
    from coordinator.recover.runner import Operator

    operator = Operator(
        say=lambda text: print_lines(text.split("\n")),
        warn=lambda text: complain(text, "warning"),
        confirm=lambda: _ask(yes),
        command=command_line(settings),
        dry_run=dry_run,
        wait=_duration(wait),
    )
    # A lost terminal stops the work as cleanly as Ctrl-C does. Under nohup it goes on.
    on_hangup = signal.getsignal(signal.SIGHUP)
    if on_hangup is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    try:
        run_until_signal(lambda: work(operator))
    except WaitingError as error:
        print_lines([f"Not done yet: {error}", f"To go on here, run: {operator.command}"])
        return EXIT_CODES["partial"]
    except NoRestoreNeededError as error:
        print_lines([*error.steps, "Nothing was stopped or changed."])
        raise
    except RefusedError as error:
        for problem in error.problems:
            print_error(str(problem))
        print_lines(["Nothing was stopped or changed."])
        return EXIT_CODES["failed"]
    finally:
        signal.signal(signal.SIGHUP, on_hangup)
    return EXIT_CODES["ok"]


def _duration(text: str) -> timedelta:
    try:
        return parse_duration(text)
    except UsageError as error:
        raise UsageError(f"--wait: {error.cause}", error.remedy) from None


async def _ask(yes: bool) -> None:
    """Raise unless --yes was given, or the answer on the terminal is yes."""
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("there is no terminal to ask on, and nothing was changed", "add --yes to go on")
    loop, typed, answer = asyncio.get_running_loop(), asyncio.Event(), b""
    loop.add_reader(sys.stdin, typed.set)
    try:
        click.echo("Go on? [y/N] ", nl=False, err=True)
        with contextlib.suppress(asyncio.CancelledError, OSError):  # Ctrl-C or a lost terminal means no.
            await typed.wait()
            answer = os.read(sys.stdin.fileno(), _LONGEST_ANSWER)
    finally:
        loop.remove_reader(sys.stdin)
    if answer.strip().lower() not in (b"y", b"yes"):
        raise CoordinatorError("not confirmed, so nothing was changed")
