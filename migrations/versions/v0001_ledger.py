"""The log, its projections and the protocol's views."""

from prefix_ledger.migrations.scripts import run_script_beside

revision = "0001"
down_revision = None


def upgrade() -> None:
    for part in ("tables", "guards", "views"):
        run_script_beside(__file__, part)
