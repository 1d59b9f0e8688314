"""The imports of each folder, against the table in docs/internals/architecture.md."""

import ast
import re

import pytest

from prefix_ledger import errors
from prefix_ledger.core import errors as core_errors
from tests.support.processes import ROOT

PUBLIC_API = {"", "errors"}
BELOW = {"core", "postgres", "runtime", "stores"}
MAY_IMPORT = {
    "ledger/core": set(),
    "migrations": {"core", "postgres"},
    "ledger/runtime": {"core"},
    "ledger/postgres": {"core", "migrations", "runtime"},
    "ledger/stores": {"core", "runtime"},
    "ledger/client": BELOW | {"gc"},
    "ledger/layer": {"client", "core", "engines", "gc", "postgres", "runtime"},
    "ledger/audit": BELOW,
    "gc": BELOW,
    "ledger/engines": {"core", "runtime"},
    "ledger/jobs": PUBLIC_API | {"engines", "gc", "runtime"},
    "ledger/gateway": PUBLIC_API | {"engines", "gc", "runtime"},
    "ledger/integrations": PUBLIC_API | {"engines", "layer", "gc", "jobs", "runtime"},
}
# By the name of a folder or a file.
EXCEPTIONS = {
    "capture.py": {"integrations"},  # the gateway stages a call through the adapter for NeMo Gym
    "drill": {"postgres", "stores"},  # it looks for leaks behind the client's back
    "gym": BELOW | {"client"},  # Gym's workers share one shard, which the public client does not offer
    "ray": {"postgres", "stores"},  # to keep the password out of Ray's logs, and to share its connection
    "rollouts": {"gateway"},  # only the gateway knows how it stores a request and its answer
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            is_migrations = node.module == "prefix_ledger" and node.names[0].name == "migrations"
            yield "prefix_ledger.migrations" if is_migrations else node.module


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_what_lies_below_it(folder):
    strays = []
    for path in (ROOT / folder).rglob("*.py"):
        excepted = (layers for start, layers in EXCEPTIONS.items() if start in path.relative_to(ROOT).parts)
        allowed = MAY_IMPORT[folder].union([folder.rpartition("/")[2]], *excepted)
        ours = (name for name in imported(path) if name.partition(".")[0] == "prefix_ledger")
        strays += [(path.name, name) for name in ours if [*name.split("."), ""][1] not in allowed]
    assert strays == []


def test_the_core_has_no_io_clock_or_randomness():
    used = {name.partition(".")[0] for path in (ROOT / "ledger/core").rglob("*.py") for name in imported(path)}
    assert not used & {"os", "io", "pathlib", "socket", "time", "datetime", "random", "secrets", "uuid", "psycopg"}


def test_every_error_has_one_home_and_those_of_the_python_api_are_exported():
    kinds = {name for name, kind in vars(core_errors).items() if isinstance(kind, type) and issubclass(kind, Exception)}
    of_the_command_line = {"NameTaken", "NotArchivable", "NotRecorded", "NotRemovable"}
    assert kinds - set(errors.__all__) == of_the_command_line
    homes = {
        path.relative_to(ROOT).as_posix()
        for folder in ("ledger", "gc", "cli")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef) and kinds & {ast.unparse(base).rpartition(".")[2] for base in node.bases}
    }
    assert homes == {"ledger/core/errors.py"}


def test_the_architecture_page_has_these_layers_and_every_table():
    page = (ROOT / "docs/internals/architecture.md").read_text()
    rows = [line.strip("|").split("|") for line in page.splitlines() if line.startswith("| `")]
    names = {row[0].strip(" `"): [set(re.findall(r"`(\w+)`", cell)) for cell in row] for row in rows}
    assert {folder: names[folder][2] for folder in MAY_IMPORT} == {f: may - PUBLIC_API for f, may in MAY_IMPORT.items()}
    reaching = {files: row[1] for files, row in names.items() if files.endswith("*") or files.startswith("gateway/")}
    assert {files.split("/")[1]: layers for files, layers in reaching.items()} == EXCEPTIONS
    tables = re.findall(r"CREATE TABLE ledger_state\.(\w+)", (ROOT / "migrations/schema.sql").read_text())
    assert [table for table in tables if f"`{table}`" not in page] == ["alembic_version"]
