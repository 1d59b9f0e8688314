"""A compact form for the cuts of a flush and for their tombstones. No row of the log is read or rewritten."""

from prefix_ledger.migrations.scripts import run_script_beside

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    for part in ("log", "tombstones"):
        run_script_beside(__file__, part)
