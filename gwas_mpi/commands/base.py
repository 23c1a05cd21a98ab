"""The skeleton of every command: keyword arguments become groups of options, and a session is opened on them."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from gwas_mpi.commands.signatures import document
from gwas_mpi.options import FUNCTIONS
from gwas_mpi.options.base import Options
from gwas_mpi.options.common import Common, Splitting
from gwas_mpi.runtime.opening import open_session
from gwas_mpi.runtime.session import Session
from gwas_mpi.study.in_memory import as_files

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    """For a command that must do something before or after its session."""

    name: str
    groups: list[Any]
    """In the order of their declaration."""

    def group(self, kind: type[T]) -> T:
        return next(group for group in self.groups if isinstance(group, kind))

    def open_session(self, common: Common | None = None) -> AbstractContextManager[Session]:
        """`common` stands in for the call's own."""
        others = [group for group in self.groups if not isinstance(group, Common)]
        return open_session(self.name, common or self.group(Common), *others)


def command(function: Callable[..., T]) -> Callable[..., T]:
    """Makes the public function of the command that has this function's name.

    A parameter that is annotated with a group of options is given that group. One that is a `Session` is given an
    open one, and one that is a `Call` the means to open it. The others come first, and stay the caller's own.
    """
    name = function.__name__.lstrip("_")
    declared = FUNCTIONS[name]
    parameters = inspect.signature(function).parameters.values()
    given = {p.name: p.annotation for p in parameters if _is_given(p.annotation)}
    own = [parameter for parameter in parameters if parameter.name not in given]

    @functools.wraps(function)
    def public(*arguments: Any, **options: Any) -> T:
        keywords = {parameter.name: options.pop(parameter.name) for parameter in own if parameter.name in options}
        inspect.Signature(own).bind(*arguments, **keywords)
        call = Call(name, declared.parse(as_files(options, splits=Splitting in declared.groups)))
        for parameter, kind in given.items():
            if kind is not Session:
                keywords[parameter] = call if kind is Call else call.group(kind)
        if Session not in given.values():
            return function(*arguments, **keywords)
        with call.open_session() as session:
            return function(*arguments, session=session, **keywords)

    return document(public, declared.groups, own)


def _is_given(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, Options | Session | Call)
