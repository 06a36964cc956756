"""Python imports this at start-up, when oversub has put this folder on its path.

Any Python that the program starts may come by here, so this file keeps to what all can parse.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
_is_for_us = "_OVERSUB_LAUNCH" in os.environ or (
    os.environ.get("_OVERSUB_BOOT") == _folder
    and os.environ.get("_OVERSUB_PYTHON") == str(sys.hexversion) + ":" + sys.prefix
)
if _is_for_us:
    import _oversub_boot  # type: ignore[import-not-found]

    del sys.modules["_oversub_boot"]

sys.path[:] = [_entry for _entry in sys.path if _entry != _folder]
sys.path_importer_cache.pop(_folder, None)
_this = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing holds.

if _is_for_us:
    _oversub_boot.main()
else:
    __import__("sitecustomize")
