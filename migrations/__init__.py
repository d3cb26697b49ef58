"""The store's schema revisions. Every hit imports this module, so it loads Alembic lazily."""

import os
import threading
from sqlite3 import Connection

REVISIONS = ("0001", "0002")
"""Oldest first. A database at any other revision is from a newer release."""

SCRIPTS = os.path.dirname(__file__)

_alembic = threading.Lock()  # It keeps the connection that it works on in globals.


def upgrade(connection: Connection) -> None:
    """Bring a database to the head revision, whole or not at all, while others wait."""
    from alembic import command
    from alembic.config import Config
    from sqlalchemy import StaticPool, create_engine
    from sqlalchemy.exc import DBAPIError

    config = Config()
    config.set_main_option("script_location", SCRIPTS.replace("%", "%%"))
    engine = create_engine("sqlite://", creator=lambda: connection, poolclass=StaticPool)
    try:
        with _alembic, engine.begin() as wrapped:
            # Alembic reads the revision after this, so those that waited find nothing to do.
            wrapped.exec_driver_sql("BEGIN IMMEDIATE")
            config.attributes["connection"] = wrapped
            command.upgrade(config, "head")
    except DBAPIError as error:
        raise error.orig or error from None
