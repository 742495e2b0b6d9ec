class Error(Exception):
    """shardmux has failed. The message names the cause and the way out."""


class SettingsError(Error):
    """A setting is missing or wrong, or the state belongs to another job."""


class DataLossError(Error):
    """Records have expired before they were read, or the stream was created again."""


class Reject(Exception):
    """Raise it from a handler for a record that can never succeed. With a sideline, its key is parked at once."""
