"""Where `Last`, `Best` and `Every` were in the first release. A pickle of one names that place."""

import sys

from suresave.policy import retention

sys.modules[f"{__name__}.retention"] = retention
