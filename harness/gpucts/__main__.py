from gpucts.cli import main

raise SystemExit(main())
