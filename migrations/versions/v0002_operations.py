"""The operator's views and functions."""

from prefix_ledger.migrations.scripts import run_script_beside

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for part in ("indexes", "views", "custody", "lineage", "history", "recoveries", "violations", "comments"):
        run_script_beside(__file__, part)
