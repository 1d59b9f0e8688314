"""What keeps a key: the rule in one view, a job's `keep_for`, and the minimum ages that collectors announce."""

from prefix_ledger.migrations.scripts import run_script_beside
from prefix_ledger.migrations.versions import v0005_roles

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    for part in ("rule", "min_ages", "rights"):
        run_script_beside(__file__, part)
    run_script_beside(v0005_roles.__file__, "setup")
