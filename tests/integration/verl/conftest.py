"""These tests need verl, in an environment of its own. They run only when named, as `make test-verl` names them."""

from pathlib import Path

import pytest

_HERE = Path(__file__).parent.resolve()


def pytest_ignore_collect(collection_path, config):
    named = ((config.invocation_params.dir / arg.partition("::")[0]).resolve() for arg in config.args)
    return not any(path.is_relative_to(_HERE) for path in named) or None


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.support.verl import task

    return task.write_model(tmp_path_factory.mktemp("model"))
