"""Compiles the small shared libraries that stand in for other people's."""

import subprocess
from pathlib import Path

STAND_INS = Path(__file__).with_name("stand_ins")


def build(source, target, *flags):
    common = ["-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["c++", *common, source, *map(str, flags), "-o", target], check=True)
    return str(target)
