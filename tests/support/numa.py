"""Machines of several NUMA nodes, for the simulated driver."""

import functools
from pathlib import Path

from support import libraries

ROOMY = 2**30
NODE_SIZE = 16 * 2**30
HEADROOM = NODE_SIZE // 16


@functools.cache
def _library(folder):
    return libraries.build(Path(__file__).with_name("numa_files.cpp"), folder / "libnuma_files.so")


def machine(tmp_path, *room, gpu_nodes=0):
    """The variables for nodes in a row, each with so much room beyond its headroom.

    The last `gpu_nodes` hold a GPU's memory, where nothing can be pinned.
    """
    folder, count = tmp_path / "nodes", len(room)
    for node, free in enumerate(room):
        (folder / f"node{node}").mkdir(parents=True)
        distances = (10 + 10 * abs(other - node) for other in range(count))
        (folder / f"node{node}/distance").write_text(" ".join(map(str, distances)) + "\n")
        sizes = {"MemTotal": NODE_SIZE, "MemFree": free, "Inactive(file)": HEADROOM}
        lines = (f"Node {node} {name}: {size >> 10:8} kB\n" for name, size in sizes.items())
        (folder / f"node{node}/meminfo").write_text("".join(lines))
    for name in ("online", "has_memory"):
        (folder / name).write_text(f"0-{count - 1}\n")
    pinnable = range(count - gpu_nodes)
    (folder / "has_normal_memory").write_text(",".join(map(str, pinnable)) + "\n")
    return {"LD_PRELOAD": _library(tmp_path.parent), "NUMA_FILES": folder, "SIM_NUMA_NODES": count}
