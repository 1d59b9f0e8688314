"""The embedded server: this user's own PostgreSQL, for when no database is named."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from prefix_ledger.postgres import schema
from prefix_ledger.postgres.embedded import permissions
from prefix_ledger.postgres.embedded.server import Server


def home() -> Path:
    """The folder of the server's data and the default store. `start` makes it."""
    if chosen := os.environ.get("PREFIX_LEDGER_HOME"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    data = Path(os.environ.get("XDG_DATA_HOME", ""))
    return (data if data.is_absolute() else Path.home() / ".local" / "share") / "prefix-ledger"


def own_server() -> Server:
    return Server(home() / "postgres")


def default_store() -> Path:
    """Made closed to other users, because it has the tokens and the home may be open."""
    permissions.own_folder(home())
    with suppress(FileExistsError):
        (home() / "store").mkdir(0o700)
    return home() / "store"


def start() -> str:
    """The server's URL, once it is running and migrated."""
    default_store()
    own = own_server()
    own.start()
    if not schema.is_current(own.url()):
        schema.migrate(own.url())
    return own.url()


def stop() -> bool:
    """False if it was not running. The data stays."""
    return own_server().stop()
