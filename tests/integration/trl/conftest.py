import os
import sys

import pytest

from tests.support.isolation import require_isolation

# Each of its launches starts an engine.
collect_ignore = [] if os.environ.get("SOAK") else ["test_colocated.py"]

# `make test-old-trl` names a folder. The processes that the tests fork look there first too.
if oldest := os.environ.get("OLDEST_TRL"):
    sys.path.insert(0, oldest)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [oldest, os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session", autouse=True)
def _only_loopback():
    """TRL reports its use, and torch listens on every address."""
    require_isolation("TRL")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.support.trl import tiny

    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def new_job(model, tmp_path_factory, url):
    from tests.support.trl.launches import Job

    return lambda **options: Job(options.pop("model", model), tmp_path_factory.mktemp("job"), url, **options)
