"""`rasteer.load`"""

import os
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError

from rasteer.errors import InputError
from rasteer.results.comparison import Comparison
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.folder import Saved, read_results
from rasteer.results.repair import Repair

_KINDS: dict[str, type[Saved]] = {stored.kind: stored for stored in (Repair, Diagnosis, Comparison)}


def load(path: str | os.PathLike) -> Any:
    """Open the folder that `repair`, `diagnose` or `compare` wrote, or its results.json. No model runs."""
    folder, fields = read_results(path)
    if not isinstance(fields["kind"], str) or fields["kind"] not in _KINDS:
        raise InputError(f"{path} holds a result of kind {fields['kind']!r}, which this rasteer cannot open.")
    damaged = f"The result in {folder} is incomplete or damaged"
    try:
        return _KINDS[fields["kind"]].from_stored(fields, folder)
    except InputError:
        raise
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{damaged}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    except (OSError, KeyError, TypeError, ValueError, SafetensorError) as error:
        raise InputError(f"{damaged}: {error!r}") from error
