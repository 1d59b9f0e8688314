"""The redo log."""

from prefix_ledger.migrations.scripts import run_script_beside
from prefix_ledger.migrations.versions import v0005_roles

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    for part in ("tables", "views", "rights"):
        run_script_beside(__file__, part)
    run_script_beside(v0005_roles.__file__, "setup")
