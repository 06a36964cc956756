import functools
from pathlib import Path

import pytest
from support import libraries


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """`stand_in(source, file, *flags)` builds native/SOURCE.cpp into a library of that name."""

    @functools.cache
    def build(source, file, *flags):
        target = tmp_path_factory.mktemp("stand_in") / file
        return libraries.build(Path(__file__).parent / f"native/{source}.cpp", target, *flags)

    return build
