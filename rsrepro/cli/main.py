"""Assemble the `rsrepro` command. It exits with 1 when a run failed, and 2 for a mistake that the user can fix."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rsrepro.cli.common import error_console
from rsrepro.cli.data import export, split
from rsrepro.cli.report import report
from rsrepro.cli.runs import doctor, merge, status
from rsrepro.cli.studies import audit, models, new_study
from rsrepro.cli.tidy import clean, forget, runs
from rsrepro.cli.train import TrainingCommand, ablate, compare, demo, reproduce, screen
from rsrepro.cli.trained import evaluate, import_runs, predict, trust
from rsrepro.errors import explain

_SECTIONS = {
    "Test a change, from data to manuscript": "split import models new-study screen compare ablate report export",
    "Use a trained model": "predict eval",
    "Look after the workspace": "status runs forget clean merge trust",
    "Reproduce FFR-YOLO and HAF-YOLO": "reproduce audit",
    "Try rsrepro on this machine": "demo doctor",
}


class _Commands(TyperGroup):
    """Lists the commands in sections, in the order in which a researcher needs them."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in _SECTIONS.items():
            commands = {name: self.commands[name] for name in names.split() if name in self.commands}
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(width), each.get_short_help_str(200)) for name, each in commands.items()]
                )


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"rsrepro {version('rsrepro')}")
        raise typer.Exit


@app.callback()
def _about(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Test whether a change to a detector really helps, or reproduce FFR-YOLO and HAF-YOLO."""


app.command("demo")(demo)
app.command("doctor")(doctor)
app.command("split")(split)
app.command("import")(import_runs)
app.command("models")(models)
app.command("screen")(screen)
app.command("compare", cls=TrainingCommand)(compare)
app.command("ablate", cls=TrainingCommand)(ablate)
app.command("reproduce", cls=TrainingCommand)(reproduce)
app.command("status")(status)
app.command("report")(report)
app.command("audit")(audit)
app.command("new-study")(new_study)
app.command("predict")(predict)
app.command("eval")(evaluate)
app.command("runs")(runs)
app.command("forget")(forget)
app.command("clean")(clean)
app.command("merge")(merge)
app.command("trust")(trust)
app.command("export")(export)


def main() -> None:
    """Run the command. A mistake that the user can fix gives one message and no traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A pipe on Windows would otherwise refuse "±" and "✓".
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="rsrepro")
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        error_console.print(f"Error: {message}")
        sys.exit(2)
