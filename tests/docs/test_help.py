"""`prefix-ledger --help` lists every command once, under its folder's heading."""

import pkgutil
import re

import typer.main

from prefix_ledger.cli import commands
from prefix_ledger.cli.main import app
from tests.support.processes import run_cli


def test_every_command_is_listed_once_under_a_heading():
    shown = run_cli("--help", env={"PYTHONPROFILEIMPORTTIME": 1})
    sections = dict(re.findall(r"^(\S.*):\n((?:  .*\n)+)", shown.stdout, re.MULTILINE))
    listed = {key: re.findall(r"^  (\S+)", sections[text], re.MULTILINE) for key, text in commands.HEADINGS.items()}
    assert set(listed) == {folder.name for folder in pkgutil.iter_modules(commands.__path__)}
    assert sorted(name for names in listed.values() for name in names) == sorted(typer.main.get_command(app).commands)
    assert ("generate" in listed["jobs"], "db" in listed["setup"]) == (True, True)

    imported = set(re.findall(r"\| +(\w+)$", shown.stderr, re.MULTILINE))
    assert imported & {"typer", "numpy", "psycopg", "pydantic", "rich", "sqlalchemy"} == {"typer"}, "these are slow"
