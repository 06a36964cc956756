"""The real OOM killer, in a 512 MB guest. See docs/host-memory.md for how to run this."""

import json
import os
import re
import sys
from pathlib import Path

import guest
import pytest

import oversub

KERNEL = os.environ.get("GUEST_KERNEL")
TIMEOUT = 1200
SCENARIOS = ["whole_machine", "container", "growing_neighbour", "three_workers"]

pytestmark = [
    pytest.mark.skipif(
        not KERNEL, reason="needs qemu, and GUEST_KERNEL from tests/oom/fetch-kernel"
    ),
    pytest.mark.timeout(TIMEOUT + 60),
    pytest.mark.parametrize("scenario", SCENARIOS),
]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    chosen = [item for item in request.session.items if item.module is request.module]
    package_parent = Path(oversub.__file__).parents[1]
    command = ["/usr/bin/env", "PATH=/usr/bin:/bin", f"PYTHONPATH={package_parent}"]
    command += [sys.executable, Path(__file__).with_name("scenarios.py")]
    command += dict.fromkeys(item.callspec.params["scenario"] for item in chosen)
    folder = tmp_path_factory.mktemp("guest")
    console = guest.boot(Path(KERNEL), command, folder, memory_mib=512, timeout=TIMEOUT)
    print(console)
    found = map(json.loads, re.findall(r"RESULT (\[.*\])", console))
    return {(scenario, launcher): result for scenario, launcher, result in found}


def test_plain_python_meets_the_oom_killer(results, scenario):
    result = results[scenario, "plain"]
    assert result["oom_kills"] > 0
    assert result["status"] == (1 if scenario == "three_workers" else -9)


def test_oversub_finishes_and_nothing_is_killed(results, scenario):
    result = results[scenario, "oversub"]
    count = result["mib"] * 2**20 // 8
    assert (result["status"], result["answer"]) == (0, str(count * (count + 1) // 2))
    assert result["oom_kills"] == 0
    assert result["bystander_alive"]
