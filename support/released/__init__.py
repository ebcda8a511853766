"""Names that a release offered and today's trainers no longer use. Users' copies of its trainers still do.

Nothing here is needed to read or change a trainer. Each name is a thin wrapper over today's code, and is imported only
when a program asks for it, which is why this package alone may import from above.
"""

import importlib
from collections.abc import Callable
from typing import Any

# The module in which a name was released → the name → the module that has it now.
MOVED = {
    "model": {
        "Tokenizer": "support.released.tokenizer",
        "latent_grid": "support.released.tokenizer",
        "from_mmbench2": "support.convert",
        "to_mmbench2": "support.convert",
    },
    "optim": {"Guard": "support.released.guard"},
    "support.flags": {
        "Parser": "support.released.flags",
        "Flags": "support.released.flags",
        "add_source_flags": "support.released.flags",
    },
    "support.metrics": {"Means": "support.released.means"},
    "support.run": {"Run": "support.released.run"},
}


def forward(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module that some names have left."""

    def find(name: str) -> Any:
        if name not in MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(MOVED[module][name]), name)

    return find
