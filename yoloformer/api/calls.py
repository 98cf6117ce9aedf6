"""What every public call does besides its own work: it checks its arguments, and leaves the process as it was."""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, get_args, get_type_hints

from pydantic import GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import core_schema

from yoloformer.config import Settings, flag_of
from yoloformer.support.errors import UserError, nearest, without_credentials
from yoloformer.support.process_state import signal_handlers
from yoloformer.support.storage import Location

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

# Left to `Location.of`, since pydantic would turn a URI into a local path.
Place = Annotated[str | os.PathLike[str] | Location, GetPydanticSchema(lambda *_: core_schema.any_schema())]
"""A path, a URI, or what an earlier call returned."""
Device = Literal["auto", "cuda", "mps", "cpu"]
Engine = Literal["auto", "local", "ray"]


def public_call(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Arguments are converted to their annotated types, so a command may pass its flags as text.

    A wrong argument or a failure of the store is a `UserError`. `**settings` are left to the settings' own validation.
    """
    signature = inspect.signature(function)
    shown = _with_settings_spelled_out(function)

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
        for keyword in keywords:
            if keyword.partition(".")[0] not in shown.parameters:
                choices = nearest(keyword, shown.parameters)
                raise UserError(f"{function.__name__}() has no keyword {keyword!r}. The nearest are {choices}.")
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise UserError(f"{function.__name__}(): {error}.") from None
        for name, value in bound.arguments.items():
            bound.arguments[name] = _converted(signature.parameters[name], value)
        try:
            with signal_handlers({}):  # Ray sets its own, and leaves them
                return function(*bound.args, **bound.kwargs)
        except BrokenPipeError:  # of the output, as under `| head`
            raise
        except OSError as error:
            raise UserError(without_credentials(str(error))) from error

    call.__signature__ = shown  # type: ignore[attr-defined]
    return call


def text_of(place: Place) -> str:
    """A string as it was given, and anything else as its full path or URI."""
    return place if isinstance(place, str) else Location.of(place).uri


def each_of(places: Iterable[Place | Sequence[Place]]) -> list[Place]:
    """A call takes its inputs one by one, or in a list."""
    flat: list[Any] = []
    for place in places:
        is_several = isinstance(place, Iterable) and not isinstance(place, str | bytes)
        flat += place if is_several else [place]  # type: ignore[arg-type]
    return flat


def dotted_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`model={"size": "small"}` becomes `model.size`, and a path becomes its text."""
    dotted: dict[str, Any] = {}
    for name, value in keywords.items():
        if isinstance(value, Mapping):
            dotted |= dotted_settings({f"{name}.{field}": inner for field, inner in value.items()})
        else:
            dotted[name.replace("-", "_")] = text_of(value) if isinstance(value, os.PathLike | Location) else value
    return dotted


def take_settings(values: dict[str, Any], kind: type[Settings]) -> dict[str, Any]:
    """Removes those of `kind` from `values`, and returns them."""
    return {name: values.pop(name) for name in kind.model_fields if name in values}


def _converted(parameter: inspect.Parameter, value: Any) -> Any:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return value
    try:
        return TypeAdapter(parameter.annotation).validate_python(value)
    except ValidationError as invalid:
        raise UserError(f"{flag_of(parameter.name)} cannot be {value!r}. {invalid.errors()[0]['msg']}.") from None


def _with_settings_spelled_out(function: Callable) -> inspect.Signature:
    """For `help` and a notebook's completion, which do not look into `**settings: Unpack[...]`."""
    hints = get_type_hints(function)  # without what `Annotated` adds for validation
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            parameters.append(parameter.replace(annotation=hints[parameter.name]))
            continue
        (keywords,) = get_args(parameter.annotation)
        for name, annotation in get_type_hints(keywords).items():
            parameters.append(inspect.Parameter(name, parameter.KEYWORD_ONLY, default=..., annotation=annotation))
    return signature.replace(parameters=parameters)
