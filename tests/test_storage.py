import os
import resource

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from rasteer import InputError
from rasteer.storage import cached, cached_json


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RASTEER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def was_built(key, size=1000):
    builds = []
    assert cached_json("stage", key, lambda: builds.append(key) or "x" * size) == "x" * size
    return bool(builds)


@pytest.mark.parametrize("fault", ["full", "not a folder"])
def test_a_cache_that_cannot_be_written_warns_once_and_the_work_goes_on(folder, caplog, fault):
    tensors, limits = {"a": np.arange(2e6)}, resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "not a folder":
        folder.touch()
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, limits[1]))
    try:
        values = [cached("stage", key, lambda: tensors, save_file, load_file) for key in "ab"]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(value is tensors for value in values)
    assert caplog.text.count("going on without it") == 1
    assert not list(folder.glob("*/*"))


def test_the_least_recently_used_entry_goes_first(monkeypatch):
    monkeypatch.setenv("RASTEER_CACHE_GB", "3.5e-6")
    assert [was_built(key) for key in "abcad"] == [True, True, True, False, True]
    assert [was_built(key) for key in "acdb"] == [False, False, False, True]


def test_an_entry_above_the_limit_evicts_nothing(monkeypatch):
    monkeypatch.setenv("RASTEER_CACHE_GB", "3.5e-6")
    assert [was_built("a"), was_built("b", 9000), was_built("b", 9000), was_built("a")] == [1, 1, 1, 0]


def test_eviction_takes_abandoned_drafts_and_none_of_the_user_s_files(folder, monkeypatch):
    monkeypatch.setenv("RASTEER_CACHE_GB", "1.5e-6")
    (folder / "stage").mkdir(parents=True)
    names = ["notes.txt", "a" * 24, f".{'b' * 24}.12345678.partial", f".{'c' * 24}.12345678.partial"]
    files = [folder / "stage" / name for name in names]
    for file in files:
        file.write_text("x" * 5000)
    for file in files[:3]:
        os.utime(file, (0, 0))
    assert all(map(was_built, "aba"))
    assert [file.exists() for file in files] == [True, True, False, True]


def test_a_limit_of_zero_stores_nothing(folder, monkeypatch):
    monkeypatch.setenv("RASTEER_CACHE_GB", "0")
    assert was_built("a")
    assert not folder.exists()


@pytest.mark.parametrize("limit", ["5GB", "-1", "nan"])
def test_a_bad_limit_is_refused_before_the_work(monkeypatch, limit):
    monkeypatch.setenv("RASTEER_CACHE_GB", limit)
    with pytest.raises(InputError, match="RASTEER_CACHE_GB must be a number"):
        cached_json("stage", "a", lambda: pytest.fail("the stage was built"))
