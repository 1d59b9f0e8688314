"""The public surface, a line for each promise. `surface.txt` has those that a release's user docs show.

At a release, add its own with: python -m tests.compatibility.surface DATABASE_URL
"""

import ast
import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path

import psycopg
import typer

from prefix_ledger.cli.main import app
from prefix_ledger.stores.contract import StoreContract
from tests.support.processes import ROOT

PINNED = Path(__file__).with_name("surface.txt")
MODULES = ("", ".errors", ".gc", ".audit", ".engines", ".stores")
# These import their peers, which may not be installed, so their source is read instead.
ADAPTERS = ("gym", "ray", "trl", "verl")
_SQL = """
SELECT 'view ' || c.relname || '.' || a.attname || ' ' || format_type(a.atttypid, NULL)
FROM pg_class AS c JOIN pg_attribute AS a ON a.attrelid = c.oid AND a.attnum > 0
WHERE c.relnamespace = 'ledger'::regnamespace
UNION ALL
SELECT 'function ' || proname || '(' || pg_get_function_arguments(oid) || ') ' || pg_get_function_result(oid)
FROM pg_proc WHERE pronamespace = 'ledger'::regnamespace
"""
# Made by the library and never by a user, so how they are constructed is no promise.
_HANDED_OUT = ("Job", "Ledger", "Run", "Checkpoint", "Shard", "Rollout", "Call", "CallResult", "State", "Event")
_CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
_LEFT_UNSAID = "prefix_ledger prefix-ledger errors integrations engines stores audit __init__ view function"


def _parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            where = "by name" if parameter.kind == parameter.KEYWORD_ONLY else f"at {place}"
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{name}({parameter.name}{default}) {where}"


def _class(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} code {kind.code}"
        yield from (f"{name} is {base.__name__}" for base in kind.__mro__[1:-3])
        return
    if kind.__name__.removeprefix("Async") not in _HANDED_OUT:
        yield from _parameters(name, kind)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    inherited = dir(tuple) if issubclass(kind, tuple) else ()
    for member in {*dir(kind), *fields}.difference(inherited):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(kind, member, None)):
                yield from _parameters(f"{name}.{member}", value)


def python():
    for suffix in MODULES:
        module = importlib.import_module(f"prefix_ledger{suffix}")
        for exported in module.__all__:
            yield (name := f"{module.__name__}.{exported}")
            if inspect.isclass(value := getattr(module, exported)):
                yield from _class(name, value)
            elif callable(value):
                yield from _parameters(name, value)


def store_contract():
    """What a store's own suite overrides or builds on. The inherited tests may change, so they are no promise."""
    yield (name := f"{StoreContract.__module__}.{StoreContract.__name__}")
    yield from (f"{name}.{member}" for member in vars(StoreContract) if not member.startswith(("_", "test_")))


def _from_source(name, node):
    yield name
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if getattr(member, "name", "_") == "__init__" or not getattr(member, "name", "_").startswith("_"):
                yield from _from_source(f"{name}.{member.name}", member)
    else:
        yield from (f"{name}({each.arg}) at {place}" for place, each in enumerate(node.args.args) if each.arg != "self")
        yield from (f"{name}({each.arg}) by name" for each in node.args.kwonlyargs)


def adapters():
    for adapter in ADAPTERS:
        body = ast.parse((ROOT / "ledger/integrations" / adapter / "__init__.py").read_text()).body
        defined = {node.name: node for node in body if hasattr(node, "name")}
        [exported] = [node.value for node in body if isinstance(node, ast.Assign) and node.targets[0].id == "__all__"]
        for each in ast.literal_eval(exported):
            name = f"prefix_ledger.integrations.{adapter}.{each}"
            yield from _from_source(name, defined[each]) if each in defined else [name]


def verl_settings():
    body = ast.parse((ROOT / "ledger/integrations/verl/settings.py").read_text()).body
    [settings] = [node for node in body if getattr(node, "name", None) == "Settings"]
    return (f"verl +prefix_ledger.{each.target.id}" for each in settings.body if isinstance(each, ast.AnnAssign))


def commands(command=None, name="prefix-ledger"):
    command = command or typer.main.get_command(app)
    yield name
    for place, parameter in enumerate(each for each in command.params if each.param_type_name == "argument"):
        yield f"{name} argument {place}: {parameter.name}"
    yield from (f"{name} {flag}" for each in command.params if each.param_type_name == "option" for flag in each.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def surface(url):
    with psycopg.connect(url) as sql:
        in_sql = [line for (line,) in sql.execute(_SQL)]
    return {*python(), *store_contract(), *adapters(), *verl_settings(), *commands(), *in_sql}


def _names(text):
    """The docs write `run` for a `Run`, and a refusal's code, such as `not_condemned`, for its class."""
    return {name.lower().replace("_", "") for name in re.findall(r"[\w-]+", text)}


def shown_in(pages, lines):
    """The lines for which one page has every name as code: the class, its member and the parameter."""
    vocabularies = [_names(" ".join(_CODE.findall(page))) for page in pages]
    for line in lines:
        promise = re.match(r"(?:view|function) [\w.]+|.*?(?= (?:=|at|by|is|code|argument) |$)", line)[0]
        # The docs say once that each handle has an asynchronous twin.
        names = _names(re.sub(r"Async|(?<=open_)async_", "", promise)) - _names(_LEFT_UNSAID)
        if any(names <= vocabulary for vocabulary in vocabularies):
            yield line


if __name__ == "__main__":
    pages = [page for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")) if page.parent.name != "internals"]
    shown = shown_in([page.read_text() for page in pages], surface(sys.argv[1]))
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*shown, *PINNED.read_text().splitlines()})))
