"""Where copies of the first release's trainers find `Run`. Today's trainers do not use it."""

from support import released

__getattr__ = released.forward(__name__)
