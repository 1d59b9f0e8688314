"""Migrations are SQL files. They have no way down, because that would drop events."""

from __future__ import annotations

from pathlib import Path

from alembic import op


def run_script_beside(module_file: str, part: str = "") -> None:
    """Runs `<module>.sql`, or `<module>_<part>.sql`, exactly as written."""
    module = Path(module_file)
    script = module.with_name(f"{module.stem}_{part}.sql" if part else f"{module.stem}.sql").read_text("utf-8")
    context = op.get_context()
    if context.as_sql:
        context.impl.static_output(script)
    else:
        op.get_bind().exec_driver_sql(script, execution_options={"no_parameters": True})
