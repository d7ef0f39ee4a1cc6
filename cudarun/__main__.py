"""`python -m cudarun`."""

from cudarun.cli import main

raise SystemExit(main())
