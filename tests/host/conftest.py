from support.hosted import hosted, library, start  # noqa: F401
from support.puppets import stage  # noqa: F401
