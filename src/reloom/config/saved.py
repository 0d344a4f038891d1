from reloom.config.statements import parse_saved as parse  # noqa: F401
from reloom.config.trust import confined  # noqa: F401
