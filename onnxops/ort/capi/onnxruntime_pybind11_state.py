"""The exceptions, and everything that is public."""

from ..errors import *  # noqa: F403
from ..interface import *  # noqa: F403
