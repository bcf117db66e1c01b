"""Progress bars, drawn on standard error so that standard output holds only results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


@contextmanager
def show_progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar with the estimated time remaining, if standard error is a terminal.

    Args:
        description: Label to the left of the bar.
        total: Number of steps at completion.

    Yields:
        A function that advances the bar by a number of steps.
    """
    console = Console(stderr=True)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        # On a terminal, `print` writes above the bar. Redirected output stays in its file.
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    ) as bar:
        task_id = bar.add_task(description, total=total)
        yield lambda step_count: bar.advance(task_id, step_count)
