"""Atomic writes, and the cache."""

from rasteer.storage.cache import cached, cached_json
from rasteer.storage.files import JsonObject, digest, expanded, parse_json, write_files, write_text

__all__ = [
    "JsonObject",
    "cached",
    "cached_json",
    "digest",
    "expanded",
    "parse_json",
    "write_files",
    "write_text",
]
