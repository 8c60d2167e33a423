"""The error that a user can mend."""


class UserError(Exception):
    """A mistake in the user's input or set-up. The message names the place and the cure.

    The command line prints it without a traceback.
    """
