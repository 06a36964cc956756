import sys

import browsing
import pytest
import recording


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return recording.build(tmp_path_factory.mktemp("recording"))


@pytest.fixture(scope="module")
def browser():
    with browsing.start() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    yield lambda path, **screen: browsing.Page(browser, path, **screen)
    # Script errors show here, and so does any attempt to load something.
    assert browser.get_log("browser") == []


@pytest.fixture
def oversub(run):
    """Runs the command, whatever its status."""
    return lambda *words, **options: run(
        [sys.executable, "-m", "oversub", *words], check=False, **options
    )
