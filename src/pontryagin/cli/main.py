"""The entry point, which turns the errors that a user can mend into one line."""

import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from pontryagin.cli.compare import compare
from pontryagin.cli.fit import fit
from pontryagin.cli.inspect import inspect
from pontryagin.cli.predict import predict
from pontryagin.cli.reproduce import reproduce
from pontryagin.report.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (fit, predict, compare, inspect, reproduce):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(version("pontryagin"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Train neural networks as optimal control problems."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: typer.echo(printable(f"warning: {message}"), err=True)
            app(arguments, prog_name="pontryagin")
    except (ValueError, FloatingPointError) as error:
        message = str(error)
    except OSError as error:
        message = (
            f"{error.filename}: {error.strerror}. Check the path and its permissions." if error.filename else str(error)
        )
    else:
        return
    typer.echo(printable(f"error: {message}"), err=True)
    sys.exit(1)
