import sys

import pytest
import recording


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return recording.build(tmp_path_factory.mktemp("recording"))


@pytest.fixture
def oversub(run):
    """Runs the command, whatever its status."""
    return lambda *words, **options: run(
        [sys.executable, "-m", "oversub", *words], check=False, **options
    )
