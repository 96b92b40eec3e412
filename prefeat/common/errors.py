"""Errors, grouped by what the caller can do about them. Each takes one message, so all of them pickle."""


class PrefeatError(Exception):
    """The base of every error that prefeat raises on purpose."""


class UsageError(PrefeatError, ValueError):
    """A call, an option or a declaration is wrong. Change the program."""


class LabelError(UsageError, LookupError):
    """The store has no such field, stage, dimension or label."""


class InputError(PrefeatError, ValueError):
    """A table, a media file or a text cannot be used. Fix or remove that input."""


class RefusedError(PrefeatError, ValueError):
    """A record would not be stored exactly, or not whole. Nothing of it was kept."""


class ContractError(PrefeatError):
    """The store was declared or produced differently. Use the same settings, or another stage or store."""


class StaleError(ContractError):
    """Records were built from other inputs. Refresh them."""


class MissingError(PrefeatError):
    """A record is not built, or a cell was skipped. Build it, or leave it out."""


class DamageError(PrefeatError):
    """Stored bytes are not what was committed. Run `prefeat verify --repair`, then build again."""


class FormatError(PrefeatError):
    """This is no store, or one that this version cannot read."""


class StorageError(PrefeatError):
    """The disk, the file system or the server failed or refused. Committed records are safe."""
