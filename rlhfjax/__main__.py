from rlhfjax.cli import main

raise SystemExit(main())
