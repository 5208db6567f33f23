"""The progress bar."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str | None) -> Iterator[Callable[[float, float], None]]:
    """Gives a function of the share done and the loss. Nothing is shown without a label, or outside a terminal."""
    if label is None:
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield lambda *_: None
        return
    text = TextColumn("{task.description}", markup=False)
    columns = text, BarColumn(), TaskProgressColumn(), TextColumn("loss {task.fields[loss]:.4g}"), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(label, total=1, loss=float("nan"))
        yield lambda share, loss: bar.update(task, completed=share, loss=loss)
