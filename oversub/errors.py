"""Errors whose message is one line that a user can act on."""


class OversubError(Exception):
    """oversub cannot do what was asked; the command line prints it with no traceback."""


class SettingError(OversubError, ValueError):
    """A flag, keyword, variable or profile holds a value that cannot be used."""
