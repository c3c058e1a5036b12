"""The errors that this package raises on purpose."""


class Mxfp4Error(Exception):
    """Base class. The command line reports these without a traceback."""


class InputError(Mxfp4Error, ValueError):
    """An argument, a variable or a file is wrong."""


class UnsupportedError(Mxfp4Error, RuntimeError):
    """The request is valid but cannot run on this machine."""
