"""job.py's work, divided among two forked processes and a spawned one."""

import multiprocessing
import sys

import numpy as np

STEP = 4 << 20
METHODS = ("fork", "fork", "spawn")


def work(pieces, pipe):
    arrays = [np.arange(i * STEP, (i + 1) * STEP) for i in pieces]
    pipe.send("ready")
    pipe.recv()
    for array in arrays:
        array += 1
    pipe.send(sum(int(array.sum()) for array in arrays))


def start(index, method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    pieces = range(index, int(sys.argv[1]) // 32, len(METHODS))
    context.Process(target=work, args=(pieces, theirs), daemon=True).start()
    theirs.close()
    return ours


if __name__ == "__main__":
    pipes = [start(index, method) for index, method in enumerate(METHODS)]
    for pipe in pipes:
        pipe.recv()
    print("ready", flush=True)
    input()
    for pipe in pipes:
        pipe.send("go")
    print(sum(pipe.recv() for pipe in pipes))
