"""Alembic's entry point. The store passes in a connection whose transaction is already open."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="streamrl_schema")
context.run_migrations()
