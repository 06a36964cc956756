import dataclasses
import os
from pathlib import Path

import pytest

from oversub.config import resolution, settings
from oversub.config.resolution import Preset, explain, resolve
from oversub.config.settings import DECLARED, Settings
from oversub.config.sizes import GIB, MIB, Budget
from oversub.errors import SettingError


@pytest.fixture(autouse=True)
def nothing_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(resolution, "_launch", None)
    for each in [*DECLARED.values(), settings.PROFILE]:
        monkeypatch.delenv(each.variable, raising=False)


def test_nothing_given_is_the_defaults():
    assert resolve(host_budget=None) == Settings()
    assert (Settings().host_budget, Settings().prefetch, Settings().stall_timeout) == (
        None,
        True,
        120,
    )


def test_keywords_of_natural_types(tmp_path):
    assert resolve(
        host_budget=12e9,
        device_budget=2 * GIB,
        spill_budget=0,
        host_headroom=Budget(fraction=0.125),
        spill_dir=Path("spill"),
        prefetch=False,
        stall_timeout="2 min",
        grace_period=0,
        chunk_size=4 * MIB,
    ) == Settings(
        host_budget=Budget(size=12 * 10**9),
        device_budget=Budget(size=2 * GIB),
        spill_budget=Budget(size=0),
        host_headroom=Budget(fraction=0.125),
        spill_dir=tmp_path / "spill",
        prefetch=False,
        stall_timeout=120,
        grace_period=0,
        chunk_size=4 * MIB,
    )


def test_settings_can_be_given_back_as_keywords():
    first = resolve(host_budget="33.3%", spill_dir=os.fsdecode(b"/a\xff $b"), stall_timeout=1e-5)
    assert resolve(**{name: getattr(first, name) for name in DECLARED}) == first
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.quiet = True


def test_each_source_beats_the_next(monkeypatch):
    def found(**keywords):
        value, origin = explain(**keywords)["host_budget"]
        return str(value), origin

    Path("job.yaml").write_text("\nhost_budget: 1G")
    monkeypatch.setenv("OVERSUB_PROFILE", "job.yaml")
    monkeypatch.setenv("OVERSUB_HOST_BUDGET", "")
    assert found() == ("1G", f"{Path.cwd()}/job.yaml:2")
    assert found(profile="static") == ("None", "default")
    monkeypatch.setenv("OVERSUB_HOST_BUDGET", "2G")
    assert found() == ("2G", "OVERSUB_HOST_BUDGET")
    assert found(host_budget="3G") == ("3G", "host_budget")
    assert found(host_budget="auto") == ("None", "host_budget")
    resolution.adopt(Preset.from_json(Preset.for_launch({"host_budget": "4G"}).to_json()))
    assert found(host_budget="3G") == ("4G", "--host-budget")
    assert resolve(profile="static").placement == "static"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"host_budgt": None}, "there is no setting 'host_budgt'; did you mean host_budget?"),
        ({"host_budget": 0}, "host_budget: '0' is too small to start"),
        ({"host_budget": True}, "host_budget: 'True' is not a size"),
        ({"host_budget": 0.5}, "did you mean 50%"),
        ({"device_budget": "15M"}, "device_budget: '15M' is too small to start; write 16M or more"),
        ({"device_budget": "0%"}, "too small to start"),
        ({"chunk_size": "33.5M"}, "did you mean 34M?"),
        ({"chunk_size": "1G"}, "did you mean 256M?"),
        ({"chunk_size": "5%"}, "is a percentage"),
        ({"stall_timeout": 0}, "out of range"),
        ({"grace_period": float("inf")}, "is not a time"),
        ({"quiet": "maybe"}, "write true or false"),
        ({"placement": "x"}, "write adaptive or static"),
        ({"trace": True}, "is not a path"),
        ({"trace": "1"}, "would name a file"),
        ({"trace": "train.py"}, "names a program"),
        ({"trace_limit": "10%"}, "is a percentage"),
        ({"trace_limit": 0}, "write 1M or more"),
        ({"budget_name": "../x"}, "is not a name"),
        ({"budget_name": "x" * 65}, "is not a name"),
        ({"spill_dir": ""}, "is not a path"),
        ({"spill_dir": False}, "spill_dir: 'False' is not a path"),
        ({"spill_dir": "~no-such-user/x"}, "has no home folder"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(SettingError) as refusal:
        resolve(**keywords)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "name", ["OVERSUB_HOST_BUDGT", "OVERSUB_HOSTBUDGET", "oversub_host_budget"]
)
def test_a_mistyped_variable_stops_the_start(name, monkeypatch):
    monkeypatch.setenv(name, "2G")
    with pytest.raises(SettingError, match=r"did you mean OVERSUB_HOST_BUDGET\?"):
        resolve()


def test_other_variables_are_left_alone(monkeypatch):
    monkeypatch.setenv("OVERSUB_WERROR", "1")
    assert resolve() == Settings()


@pytest.mark.parametrize("name", ["OVERSUB_TRACES", "OVERSUB_OBSERVER", "oversub_budget_name"])
def test_a_near_miss_for_a_harmless_setting_is_only_named(name, monkeypatch):
    monkeypatch.setenv(name, "1")
    assert resolve() == Settings()
    [warning] = resolution.doubtful_variables()
    assert f"'{name}'; did you mean OVERSUB_" in warning


def test_off_overrides_a_later_source(monkeypatch, tmp_path):
    monkeypatch.setenv("OVERSUB_TRACE", "job.trace")
    assert resolve().trace == tmp_path / "job.trace"
    assert resolve(trace="off").trace is resolve(trace=False).trace is None
