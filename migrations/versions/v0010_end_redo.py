"""`end_redo` and `withdraw` in the views that read the log, and the drift."""

from prefix_ledger.migrations.scripts import run_script_beside
from prefix_ledger.migrations.versions import v0005_roles

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    for part in ("drift", "history", "recoveries", "violations"):
        run_script_beside(__file__, part)
    run_script_beside(v0005_roles.__file__, "setup")
