"""The command line: parses options, calls the API, and turns a failure into one line."""

import gc
import inspect
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Annotated, Any

import typer
import typer.core

import gwas_mpi
from gwas_mpi.checkpoints import on_sigterm
from gwas_mpi.errors import GwasError
from gwas_mpi.options import COMMANDS
from gwas_mpi.options.base import Files, Names, Numbers, Paths, flag


def _parameter(item: Field[Any]) -> inspect.Parameter:
    kind: Any = item.type
    default: Any = item.default
    metavar = "|".join(item.metadata["choices"]) or None
    if kind in (Files, Paths):
        kind = list[str] | None if kind == Files else list[Path] | None
        default = default or None
        metavar = "FILE"
    elif kind in (Names, Numbers):
        kind = list[str] | None
        default = [",".join(map(str, default))] if default else None
        metavar = "LIST"
    return inspect.Parameter(
        item.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=Annotated[kind, typer.Option(flag(item.name), help=item.metadata["help"], metavar=metavar)],
    )


class _NoRepeats(typer.core.TyperCommand):
    """Click would keep only the last value of an option that takes one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                raise GwasError(f"{option.opts[0]} is given {count} times, but takes one value")
        return super().parse_args(ctx, args)


def _command(name: str) -> Callable[..., None]:
    items = [item for group in COMMANDS[name].groups for item in fields(group)]

    def call(**arguments: Any) -> None:
        for item in items:
            if item.type in (Names, Numbers) and arguments[item.name]:
                arguments[item.name] = ",".join(arguments[item.name])
        result = getattr(gwas_mpi, name)(**arguments)
        if error := getattr(result, "error", None):
            raise GwasError(error)
        failed = getattr(result, "failed", {})
        if failed and not arguments["keep_going"]:
            trait, reason = next(iter(failed.items()))
            raise GwasError(f"{len(failed)} trait(s) have no results, and the rest do; {trait}: {reason}")

    parameters = [_parameter(item) for item in items]
    parameters.sort(key=lambda parameter: parameter.default is not inspect.Parameter.empty)
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gwas-mpi {gwas_mpi.__version__}")
        raise typer.Exit


def _program(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Mixed-model GWAS on packed genotypes, on CPUs and GPUs, alone or under MPI."""


def _describe(error: BaseException) -> str:
    if isinstance(error, GwasError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if isinstance(error, MemoryError):
        return f"out of memory ({error}); analyse fewer traits at once, or spread the job over more nodes"
    if isinstance(error, OSError) and error.errno:
        return ": ".join(str(part) for part in (error.filename, os.strerror(error.errno)) if part)
    if hasattr(error, "format_message"):
        return f"{error.format_message()} (see --help)"
    return f"unexpected {type(error).__name__}: {error} (run.log has the details)"


class _NoPandas:
    """No command uses pandas, but Arrow loads it wherever it is installed, which can take longer than a small job."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def main() -> None:
    gc.set_threshold(100_000)  # importing Numba makes so many objects that collections would cost a small job dearly
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_program)
    for name, command in COMMANDS.items():
        example = f"\b\nExample: gwas-mpi {name} {command.example}"  # \b keeps Click from wrapping it
        app.command(name, cls=_NoRepeats, help=command.summary, epilog=example)(_command(name))
    # Idle OpenMP threads spin for milliseconds by default, which is ruinous on cores shared with other jobs.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    sys.meta_path.insert(0, _NoPandas())
    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="gwas-mpi", standalone_mode=False)
    except (Exception, KeyboardInterrupt) as error:
        from gwas_mpi.parallel import announce_failure

        announce_failure("gwas-mpi: error: " + " ".join(_describe(error).splitlines()))
        status = getattr(error, "exit_code", 1)
    gc.freeze()  # spares a small job the collection at exit
    sys.exit(status)
