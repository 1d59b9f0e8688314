"""Going forward in the views that read the log, and what each launch reused."""

from prefix_ledger.migrations.scripts import run_script_beside
from prefix_ledger.migrations.versions import v0005_roles

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for part in ("history", "recoveries", "violations"):
        run_script_beside(__file__, part)
    run_script_beside(v0005_roles.__file__, "setup")
