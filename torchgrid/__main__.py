from torchgrid.cli import main

raise SystemExit(main())
