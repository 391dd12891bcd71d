"""Prints, as JSON, the commands and the Python names of the code that it is run with.

It is run with the release, so it may use that commit's private names. Its two describing functions for
signatures and flags also serve the tests, for the present code.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import typing

import click
import pydantic

import coordinator

# The packages whose classes the service puts together.
WIRED_PACKAGES = {"service", "backup", "catalog", "journal", "web"}


def signature_of(function):
    """The parameters as [name, kind, whether required], or None if Python cannot tell."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return {
        "async": inspect.iscoroutinefunction(function),
        "parameters": [
            [p.name, p.kind.name, p.default is p.empty and not p.kind.name.startswith("VAR_")]
            for p in parameters
        ],
    }


def flags_of(command):
    """One line for each thing that a user may type after the command, and for each that may be left out."""
    facts = []
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter) + 1}"]
        else:
            spellings = parameter.opts + parameter.secondary_opts
        traits = ["is a switch" if getattr(parameter, "is_flag", False) else "takes a value"]
        traits += [f"takes {choice}" for choice in getattr(parameter.type, "choices", ())]
        traits += ["repeats"] if parameter.multiple or parameter.nargs == -1 else []
        traits += [] if parameter.required else ["is optional"]
        facts += [f"{spelling} {trait}" for spelling in spellings for trait in traits]
    return [*facts, *(f"needs at most {n} parameters" for n in range(_required(command), 4))]


def _required(command):
    return sum(parameter.required for parameter in command.params)


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("coordinator.")


def _is_data(cls):
    return dataclasses.is_dataclass(cls) or issubclass(cls, pydantic.BaseModel | tuple | Exception)


def _classes_in(annotation):
    if inspect.isclass(annotation) and _is_ours(annotation):
        yield annotation
    for part in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from _classes_in(part)


def _is_wiring(thing):
    """Whether it is a part of the service that cannot be built or called without other such parts."""
    if thing.__module__.split(".")[1] not in WIRED_PACKAGES or signature_of(thing) is None:
        return False
    parameters = inspect.signature(thing).parameters.values()
    needed = [cls for p in parameters for cls in _classes_in(p.annotation) if not _is_data(cls)]
    if inspect.isclass(thing):
        return bool(needed)
    return any(map(_is_wiring, needed))


def _members_of(cls):
    """The public methods and properties that our own code gives the class."""
    for base in filter(_is_ours, cls.__mro__):
        for name, member in vars(base).items():
            if name.startswith(("_", "model_")):
                continue
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                yield name, signature_of(getattr(cls, name))
            elif inspect.isdatadescriptor(member) or hasattr(member, "attrname"):
                yield name, None


def _names_in(module):
    """Each public name with its signature, which is None where only the name is promised."""
    for name, thing in list(vars(module).items()):
        if name.startswith("_"):
            continue
        if re.search(rf"^{name}(: .*)? = ", inspect.getsource(module), re.MULTILINE) and name != "log":
            yield name, None  # A constant or a type alias.
        if isinstance(thing, click.Command):
            if thing.callback and thing.callback.__module__ == module.__name__:
                yield name, None
        elif callable(thing) and (
            getattr(thing, "__module__", "") == module.__name__ or name in getattr(module, "__all__", ())
        ):
            wiring = _is_wiring(thing)
            yield name, None if wiring else signature_of(thing)
            if inspect.isclass(thing) and not wiring:
                yield from ((f"{name}.{member}", signature) for member, signature in _members_of(thing))


def describe():
    from coordinator.cli import main, shell

    modules = [
        importlib.import_module(found.name)
        for found in pkgutil.walk_packages(coordinator.__path__, "coordinator.")
    ]
    return {
        "program": flags_of(main),
        "commands": {name: flags_of(command) for name, command in main.commands.items()},
        "command_aliases": shell._K3S_COMMANDS,
        "flag_aliases": shell._K3S_FLAGS,
        "python": {module.__name__: dict(_names_in(module)) for module in modules},
        "entry_points": [
            module.__name__.removesuffix(".__main__")
            for module in modules
            if re.search('^if __name__ == "__main__"', inspect.getsource(module), re.MULTILINE)
        ],
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
