"""Reads Inspect's `.eval` files, which are zip archives with one JSON file for each sample."""

import json
import zipfile
import zlib
from pathlib import Path

from rasteer.errors import InputError
from rasteer.storage import expanded
from rasteer.tasks.fields import Records
from rasteer.tasks.files import damaged
from rasteer.tasks.limits import MAX_BUNDLE_CHARACTERS, TOO_LONG, is_too_large
from rasteer.tasks.values import DECODER


def read_eval_archive(path: Path) -> Records:
    try:
        with zipfile.ZipFile(expanded(path)) as archive:
            for name in sorted({name for name in archive.namelist() if name.startswith("samples/")}):
                with archive.open(name) as file:
                    text = file.read(MAX_BUNDLE_CHARACTERS + 1).decode(errors="replace")
                if is_too_large(text):
                    raise InputError(f"{path}, {name}: {TOO_LONG}")
                yield {"eval": name, "samples": [DECODER.decode(text)]}, f"{path}, {name}"
    except NotImplementedError as error:
        raise InputError(
            f"{path} is compressed with zstd, which takes Python 3.14. Use what `inspect log dump` prints."
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RecursionError, json.JSONDecodeError) as error:
        raise damaged(path, "an Inspect log", str(error)) from error
