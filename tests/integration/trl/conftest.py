import os
import sys

import pytest

# `make test-old-trl` names a folder. The processes that the cases fork look there first too.
if oldest := os.environ.get("OLDEST_TRL"):
    sys.path.insert(0, oldest)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [oldest, os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.support.trl import tiny

    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def new_job(model, tmp_path_factory, url):
    from tests.support.trl.launches import Job

    return lambda **options: Job(options.pop("model", model), tmp_path_factory.mktemp("job"), url, **options)
