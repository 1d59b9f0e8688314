"""Alembic migrations: tables, views, triggers and grants."""
