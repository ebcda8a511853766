"""Plumbing that the trainers share and nobody copies."""

import sys
from pathlib import Path

if __name__ == "support" and sys.argv[0].endswith(".py") and Path(sys.argv[0]).is_file():  # not a wheel's command
    from support import errors
    from support.legacy import upgrade

    try:
        upgrade.refuse_old_trainer(Path(sys.argv[0]))
    except errors.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.status)
