from rlhfjax.cli import start

raise SystemExit(start())
