"""The exceptions, and everything that is public."""

from .. import *  # noqa: F403
from ..errors import *  # noqa: F403
