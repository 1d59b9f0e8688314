"""A real PostgreSQL for each test process, and a database of its own for each test."""

import itertools
import shutil
import signal
from contextlib import contextmanager

import psycopg
import pytest
from hypothesis import HealthCheck, settings
from pytest_postgresql.janitor import DatabaseJanitor

from prefix_ledger.postgres import embedded
from tests.support.isolation import is_marked
from tests.support.processes import run_cli
from tests.support.services.servers import TcpServer

pytest_plugins = ["tests.support.isolation", "tests.support.job", "tests.support.learner", "tests.support.outages"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

_LONGEST_FILES = [
    "kills",
    "transferqueue",
    "vllm",
    "train",
    "jobs_with_peers",
    "ray",
    "database",
    "processes",
    "packaging",
    "benchmarks",
]
_numbers = itertools.count()


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and the programs that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "peers: needs what only `make test PEERS=1` installs")
    config.addinivalue_line("markers", "slow: left out of `make test` to keep it quick, and run with PEERS=1")


def pytest_ignore_collect(collection_path, config):
    """Leaves unimported the files that are all `peers`, since what they import may not be installed."""
    if config.getoption("markexpr").startswith("not peers") and collection_path.match("test_*.py"):
        return is_marked(collection_path, "peers") or None
    return None


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker starts one while the others are finishing."""
    places = {f"test_{name}.py": place for place, name in enumerate(_LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@contextmanager
def _private_home(tmp_path_factory):
    home = tmp_path_factory.getbasetemp() / f"home-{next(_numbers)}"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PREFIX_LEDGER_URL", raising=False)
        patch.setenv("PREFIX_LEDGER_HOME", str(home))
        yield home
        patch.setenv("PREFIX_LEDGER_HOME", str(home))
        embedded.stop()
        shutil.rmtree(embedded.own_server().data, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Keeps fixtures of wider scope than a test away from the user's own ledger too."""
    with _private_home(tmp_path_factory):
        yield


@pytest.fixture(autouse=True)
def ledger_home(tmp_path_factory):
    """The test's own PREFIX_LEDGER_HOME. An embedded server that the test starts there is stopped afterwards."""
    with _private_home(tmp_path_factory) as home:
        yield home


@pytest.fixture(scope="session")
def postgres_server(tmp_path_factory):
    """Shared by every test in this process, so a test that stops a server starts its own."""
    server = TcpServer(tmp_path_factory.mktemp("postgres"), settings={"fsync": "off", "full_page_writes": "off"})
    try:
        server.start()
        yield server
    finally:
        server.kill()
        shutil.rmtree(server.data, ignore_errors=True)


@contextmanager
def _database(server, template=None):
    name = f"test_{next(_numbers)}"
    with DatabaseJanitor(user=server.user, host=server.host, port=server.port, dbname=name, template_dbname=template):
        yield name


@pytest.fixture(scope="session")
def _template(postgres_server):
    from prefix_ledger.postgres import schema

    with _database(postgres_server) as name:
        schema.migrate(postgres_server.url(name))
        yield name


@pytest.fixture
def empty_url(postgres_server):
    with _database(postgres_server) as name:
        yield postgres_server.url(name)


@pytest.fixture
def database(postgres_server, _template):
    """The name of the test's migrated database."""
    with _database(postgres_server, _template) as name:
        yield name


@pytest.fixture
def url(postgres_server, database):
    return postgres_server.url(database)


@pytest.fixture
def tcp_url(postgres_server, database):
    """The same database as `url`, over loopback TCP and with a password."""
    return postgres_server.tcp_url(database)


@pytest.fixture(scope="module")
def module_url(postgres_server, _template):
    with _database(postgres_server, _template) as name:
        yield postgres_server.url(name)


@pytest.fixture
def sql(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


@pytest.fixture
def cli(url):
    """Runs the real `prefix-ledger` on the test's database."""

    def call(*args, env=None, **options):
        return run_cli(*args, env={"PREFIX_LEDGER_URL": url, **(env or {})}, **options)

    return call
