"""The exceptions that ttp raises or understands."""


class TtpError(Exception):
    """Base of ttp's own errors. The message names the cause and the remedy."""


class UsageError(TtpError):
    """A setting, a flag or a call is wrong. Running again unchanged will not help."""


class Interrupted(TtpError):
    """The work in progress was cut short by a fault, here or on another rank."""


class ControllerLost(TtpError):
    """The controller cannot be reached, so no verdict will come."""


class StateLost(RuntimeError):
    """Raise or report this when the rank's state is unusable, as after an uncorrectable memory error."""
