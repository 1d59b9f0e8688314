"""What users install: a wheel or a git URL, far from the checkout."""

import json
import re
import shutil
import sys
import tomllib
import zipfile

import psycopg
import pytest

from tests.support.processes import ROOT, run

pytestmark = pytest.mark.peers

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
FOLDERS = {
    folder: package.replace(".", "/") for package, folder in PROJECT["tool"]["setuptools"]["package-dir"].items()
}


def succeed(*command, env=None, **options):
    done = run(*command, env={"PYTHONPATH": None, **(env or {})}, timeout=500, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree's sources, so that no earlier build's leftovers can hide a gap."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "Sources"]):
        succeed(*git, *step)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, source, tmp_path_factory):
    """The `bin` folder of a new environment with only the base package in it."""
    target = request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{source.as_uri()}"
    environment = tmp_path_factory.mktemp("environment")
    succeed(sys.executable, "-m", "venv", "--without-pip", environment)
    # One of the two takes the oldest version that we claim of each dependency. They have no wheels for Python 3.13.
    lowest = [each.partition(",")[0].replace(">=", "==") for each in PROJECT["project"]["dependencies"]]
    oldest = lowest if request.param == "git" and sys.version_info < (3, 13) else []
    succeed(
        sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "--no-compile", target, *oldest
    )
    yield environment / "bin"
    shutil.rmtree(environment)


@pytest.fixture
def program(installed, tmp_path):
    return lambda *args, **options: succeed(installed / "prefix-ledger", *args, cwd=tmp_path, **options)


def test_the_wheel_holds_every_source_file_and_nothing_else(source, wheel):
    sources = {
        f"{package}/{file.relative_to(source / folder)}"
        for folder, package in FOLDERS.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert "prefix_ledger/py.typed" in names
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_base_install_stands_alone_without_torch(installed, tmp_path):
    probe = "import importlib.util as u, prefix_ledger; print(u.find_spec('torch'), prefix_ledger.__file__)"
    assert succeed(installed / "python", "-c", probe, cwd=tmp_path).startswith(f"None {installed.parent}")


def test_version_and_shell_completion(program):
    assert program("--version") == f"prefix-ledger {PROJECT['project']['version']}\n"
    typed = {"_PREFIX_LEDGER_COMPLETE": "complete_bash", "COMP_WORDS": "prefix-ledger db st", "COMP_CWORD": "2"}
    assert sorted(program(env=typed).split()) == ["start", "stop"]


def test_help_has_its_groups_and_a_missing_argument_is_refused(program, installed):
    assert re.search(r"^Set up the database:\n  db ", program("--help"), re.MULTILINE)
    refused = run(installed / "prefix-ledger", "why", env={"PYTHONPATH": None})
    assert (refused.returncode, "Missing argument" in refused.stderr) == (2, True)


def test_migrate(program, empty_url):
    assert json.loads(program("migrate", "--url", empty_url, "--json"))
    with psycopg.connect(empty_url) as connection:
        assert connection.execute("SELECT count(*) FROM ledger.events").fetchone() == (0,)


def test_drill_on_the_embedded_server(program, postgres_server, tmp_path):
    programs = {"PREFIX_LEDGER_PG_BIN": postgres_server.programs()}
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    assert "PASSED" in program("drill", "--prompts", "prompts.txt", "--max-tokens", "32", env=programs)
    with psycopg.connect(program("db", "url", env=programs).strip()) as connection:
        assert connection.execute("SELECT count(*) FROM ledger.events").fetchone()[0] > 0
