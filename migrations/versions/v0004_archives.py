"""Archiving a run, each run's lasting identity, and the log as it was written."""

from prefix_ledger.migrations.scripts import run_script_beside

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    run_script_beside(__file__)
