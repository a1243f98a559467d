"""`rasteer.load`"""

import os
from typing import Any

from rasteer.results.comparison import Comparison
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.folder import load_result
from rasteer.results.repair import Repair


def load(path: str | os.PathLike) -> Any:
    """Open the folder that `repair`, `diagnose` or `compare` wrote, or its results.json. No model runs."""
    return load_result(path, Repair, Diagnosis, Comparison)
