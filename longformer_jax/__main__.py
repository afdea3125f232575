import sys

from longformer_jax.cli import main

sys.exit(main())
