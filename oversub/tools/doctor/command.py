"""Runs the checks in order, and prints each section as it ends. This process never starts CUDA."""

import dataclasses
import json
import platform
import shutil
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from oversub.config import resolution, settings
from oversub.config.settings import Settings
from oversub.errors import OversubError
from oversub.runtime import memory_kind
from oversub.tools.doctor import disk_checks, findings, gpu_checks, host_checks
from oversub.tools.doctor.findings import Finding, from_error, ok, problem, warning
from oversub.tools.doctor.probes import Prober

Section = tuple[str, list[Finding]]

_REINSTALL = "reinstall oversub"


def run(flags: Mapping[str, str], *, timeout: float, as_json: bool) -> int:
    """The exit status: 1 if there is a problem. Raises SettingError for a flag that is wrong."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    found: list[tuple[str, Finding]] = []
    for title, section in _examine(flags, timeout):
        found += [(title, finding) for finding in section]
        if not as_json:
            shown = (line for finding in section for line in findings.lines(finding, width))
            print(title, *shown, sep="\n", flush=True)
    statuses = [finding.status for _, finding in found]
    problems, warnings = statuses.count("problem"), statuses.count("warning")
    if as_json:
        checks = [{"section": title, **dataclasses.asdict(finding)} for title, finding in found]
        report = {"version": 1, "problems": problems, "warnings": warnings, "checks": checks}
        print(json.dumps(report, indent=2))
    else:
        print(
            "\n" + f"{_counted(problems, 'problem')}, {_counted(warnings, 'warning')}".capitalize()
        )
    return 1 if problems else 0


def _counted(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'' if count == 1 else 's'}"


def _examine(flags: Mapping[str, str], timeout: float) -> Iterator[Section]:
    in_force, about_settings = _read_settings(flags)
    yield "Settings", about_settings
    prober = Prober(in_force, timeout)

    driver = prober.run("driver", gpu_checks.BROKEN_DRIVER, gpu_checks.driver)
    cuda_version, count = _value(driver, "cuda_version"), _value(driver, "count")
    kind = _kind_of_memory(in_force, cuda_version) if count else None
    yield "Driver", [*driver, *([kind] if kind else [])]
    for ordinal in range(count):
        uses_managed = kind is not None and kind.values.get("kind") == "managed"
        yield f"GPU {ordinal}", _examine_gpu(prober, ordinal, cuda_version, uses_managed)

    memory = prober.run("host budget", _REINSTALL, host_checks.memory)
    yield "Host", memory + prober.run("limits", _REINSTALL, host_checks.system)
    yield "Spill", prober.run("disk", disk_checks.ANOTHER_DISK, disk_checks.spill)


def _examine_gpu(prober: Prober, ordinal: int, cuda_version: int, managed: bool) -> list[Finding]:
    found = prober.run("device", gpu_checks.BROKEN_DRIVER, gpu_checks.device, ordinal, managed)
    has_context = any(finding.name == "bus" for finding in found)
    if has_context and _can_page(cuda_version):
        cure = "use another driver or CUPTI release, and report this output"
        found += prober.run("self-check", cure, gpu_checks.self_check, ordinal)
    return found


def _can_page(cuda_version: int) -> bool:
    try:
        memory_kind.choose(Settings(memory="paged"), cuda_version)
    except OversubError:
        return False
    return True


def _value(found: list[Finding], name: str) -> Any:
    return next((finding.values[name] for finding in found if name in finding.values), 0)


def _read_settings(flags: Mapping[str, str]) -> tuple[Settings, list[Finding]]:
    """If a profile or a variable is broken, the checks go on with the flags alone."""
    given = resolution.read_flags(flags)
    found = [ok("platform", f"Python {platform.python_version()}, Linux {platform.release()}")]
    try:
        resolution.adopt(resolution.Preset.for_launch(flags))
        given = resolution.explain()
    except OversubError as error:
        found.append(from_error("settings", error, "correct it, or do without it"))
        given.pop(settings.PROFILE.name, None)
    for name, (value, origin) in given.items():
        if origin != "default":
            text = settings.DECLARED[name].type.write(value)
            found.append(ok(name, f"{text}, from {origin}", value=text, origin=origin))
    for doubt in resolution.doubtful_variables():
        if not any(doubt.startswith(finding.text) for finding in found):
            found.append(warning("variable", doubt, "rename it, or unset it"))
    return Settings.of(given), found


def _kind_of_memory(in_force: Settings, cuda_version: int) -> Finding:
    try:
        kind = memory_kind.choose(in_force, cuda_version)
    except OversubError as error:
        cause, _, cure = str(error).rpartition("; " if "; " in str(error) else ": ")
        return problem("kind of memory", cause, cure)
    name = "managed" if kind.managed else "paged"
    if kind.limitation:
        limitation, _, cure = kind.limitation.partition(". To have it, ")
        return warning("kind of memory", f"{name}: {limitation}", cure, kind=name)
    why = "the driver is new enough" if in_force.memory == "auto" else "the settings ask for it"
    beyond = "; past the host budget, paged" if kind.overflows else ""
    return ok("kind of memory", f"{name}, because {why}{beyond}", kind=name)
