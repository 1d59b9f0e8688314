"""Where each collector notes its latest pass."""

from prefix_ledger.migrations.scripts import run_script_beside

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    run_script_beside(__file__)
