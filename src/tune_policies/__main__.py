from tune_policies.cli.main import main

raise SystemExit(main())
