"""${message}"""

from prefix_ledger.migrations.scripts import run_script_beside

revision = ${repr(up_revision)}
down_revision = ${repr(down_revision)}


def upgrade() -> None:
    run_script_beside(__file__)
