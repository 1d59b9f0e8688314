"""The auditor's, the writer's and the collector's roles."""

from prefix_ledger.migrations.scripts import run_script_beside

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for part in ("rights", "setup"):
        run_script_beside(__file__, part)
