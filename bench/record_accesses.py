"""Records a program's access log, for tests/native/test_replay.py.

oversub run --device-budget 2G bench/record_accesses.py OUT.txt.gz PROGRAM.py [ARGUMENTS]
"""

import gzip
import runpy
import sys
from pathlib import Path

from oversub._native import gpu

output, *sys.argv = sys.argv[1:]
gpu.log_accesses()
runpy.run_path(sys.argv[0], run_name="__main__")
Path(output).write_bytes(gzip.compress(gpu.access_log().encode(), mtime=0))
