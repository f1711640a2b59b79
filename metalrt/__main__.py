import sys

from metalrt._cli import main

sys.exit(main())
