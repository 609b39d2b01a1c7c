"""The errors that Strata raises on purpose."""


class StrataError(ValueError):
    """Bad input. The message names the thing, the cause and the way out."""


class VerificationError(StrataError):
    """The input was acceptable, but a check of the result failed."""
