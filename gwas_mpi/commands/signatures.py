"""The public functions' signatures and docstrings, and the stub that editors and mypy read, all from the options.

`python -m gwas_mpi.commands.signatures` writes the stub again, and a test holds that it is up to date.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from numpy.typing import ArrayLike

import gwas_mpi
from gwas_mpi.options import FUNCTIONS
from gwas_mpi.options.base import Files, Names, Numbers, Options
from gwas_mpi.study import in_memory
from gwas_mpi.study.in_memory import GenotypeInput, ListInput, PathInput, PathsInput, TableInput

F = TypeVar("F", bound=Callable[..., Any])
STUB = Path(gwas_mpi.__file__).with_suffix(".pyi")
_ALIASES: dict[str, Any] = {
    "ArrayLike": ArrayLike,
    "GenotypeInput": GenotypeInput,
    "ListInput": ListInput,
    "PathInput": PathInput,
    "PathsInput": PathsInput,
    "TableInput": TableInput,
}
"""The stub names these, and does not spell them out."""
_IN_MEMORY = {
    **dict.fromkeys(in_memory.GENOTYPES, GenotypeInput),
    **dict.fromkeys(in_memory.TABLES, TableInput),
    **dict.fromkeys(in_memory.LISTS, ListInput),
}
_ACCEPTED: dict[Any, Any] = {
    Path: PathInput,
    Path | None: PathInput,
    Files: PathsInput,
    Names: str | int | Sequence[str | int],
    Numbers: str | float | Sequence[float],
}
"""What a caller may pass for a field of each type."""
_WIDTH = 100
"""Of a docstring's lines."""


def _parameter(item: Field[Any], out_is_optional: bool) -> inspect.Parameter:
    default = None if item.name == "out" and out_is_optional else item.default
    kind: Any = _IN_MEMORY.get(item.name) or _ACCEPTED.get(item.type, item.type)
    if (item.name, item.type) == ("prevalence", Names):
        kind = str | float | Sequence[str] | Mapping[str, float]
    if choices := item.metadata["choices"]:
        kind = Literal[tuple(choices)]
    return inspect.Parameter(
        item.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if default is MISSING else default,
        annotation=kind | None if default is None else kind,
    )


def document(function: F, groups: Sequence[type[Options]], leading: Sequence[inspect.Parameter]) -> F:
    """Gives `function` its `leading` parameters, and then one keyword for each option."""
    items = [item for group in groups for item in fields(group)]
    # Given genotypes and no `out`, a function writes to a temporary folder.
    out_is_optional = any(item.name == "geno" and item.default is MISSING for item in items)
    parameters = [*leading, *(_parameter(item, out_is_optional) for item in items)]
    _sign(function, parameters)
    lines = [f"{item.name}: {item.metadata['help']}" for item in items]
    described = [textwrap.fill(line, _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8) for line in lines]
    function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *described])
    return function


def _sign(function: Any, parameters: Sequence[inspect.Parameter]) -> None:
    returned = inspect.signature(function).return_annotation
    function.__signature__ = inspect.Signature(parameters, return_annotation=returned)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters} | {"return": returned}


def with_options(group: type[Options]) -> Callable[[F], F]:
    """For a function whose `**options` are this group's."""

    def decorate(function: F) -> F:
        own = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
        return document(function, [group], own)

    return decorate


def either_of(on_files: Callable[..., Any], on_arrays: Callable[..., Any]) -> Callable[[F], F]:
    """For a function that is one of two. It has the parameters of both, none required; the stub has each form."""

    def decorate(function: F) -> F:
        both = {**inspect.signature(on_arrays).parameters, **inspect.signature(on_files).parameters}
        _sign(function, [p.replace(default=None) if p.default is p.empty else p for p in both.values()])
        function.__doc__ = f"{on_files.__doc__}\n\nGiven two arrays first, it is this:\n\n{on_arrays.__doc__}"
        function.forms = (on_files, on_arrays)  # type: ignore[attr-defined]
        return function

    return decorate


def _source(annotation: Any) -> str:
    """With full names, but for the aliases and the names of `typing`. It is the same in every version of Python."""
    for name, alias in _ALIASES.items():
        if annotation in (alias, alias | None):
            return name if annotation == alias else f"{name} | None"
    if get_origin(annotation) in (Union, UnionType):
        return " | ".join(map(_source, get_args(annotation)))
    return "None" if annotation is NoneType else inspect.formatannotation(annotation).replace("typing.", "")


def _stub_of(name: str, function: Callable[..., Any]) -> Iterator[str]:
    if forms := getattr(function, "forms", ()):
        for form in forms:
            yield "@overload"
            yield from _stub_of(name, form)
        return
    signature = inspect.signature(function)
    yield f"def {name}("
    last_kind = None
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and last_kind is not parameter.kind:
            yield "    /, *," if last_kind is parameter.POSITIONAL_ONLY else "    *,"
        last_kind = parameter.kind
        default = "" if parameter.default is parameter.empty else f" = {_literal(parameter.default)}"
        yield f"    {parameter.name}: {_source(parameter.annotation)}{default},"
    yield f") -> {_source(signature.return_annotation)}:"
    summary = str(function.__doc__).partition("\n\n")[0]
    yield f'    """{summary}"""'


def _literal(value: Any) -> str:
    return "..." if isinstance(value, Path) else repr(value)


def stub() -> str:
    body = "\n".join(line for name in sorted(FUNCTIONS) for line in _stub_of(name, getattr(gwas_mpi, name)))
    modules = set(re.findall(r"\b((?:gwas_mpi|collections|pathlib)(?:\.[a-z_]+)*)\.[A-Z]", body))
    head = [
        "# Written by `python -m gwas_mpi.commands.signatures`, from gwas_mpi/options. Do not edit.",
        *(f"import {module}" for module in sorted(modules)),
        "from typing import Any, Literal, overload",
        "from numpy.typing import ArrayLike",
        "from gwas_mpi.errors import GwasError as GwasError",
        "from gwas_mpi.study.in_memory import Cohort as Cohort",
        "from gwas_mpi.study.in_memory import GenotypeInput, ListInput, PathInput, PathsInput, TableInput",
        "__version__: str",
    ]
    return "\n".join([*head, body, ""])


if __name__ == "__main__":
    STUB.write_text(stub())
