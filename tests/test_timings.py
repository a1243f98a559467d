import pytest

from rasteer.storage import cached_json, timings


@pytest.fixture
def spend(monkeypatch, tmp_path):
    """Work that moves a pretend clock."""
    clock = [0.0]
    monkeypatch.setattr(timings, "_now", lambda: (clock[0], clock[0] / 2))
    monkeypatch.setenv("RASTEER_CACHE", str(tmp_path))

    def work(seconds):
        clock[0] += seconds
        return seconds

    return work


def charged(*stages):
    _, by_entry = timings.timed("row", "making", lambda: [stage() for stage in stages])
    del by_entry["row"]
    return sorted(map(tuple, by_entry.values()))


def test_a_shared_stage_runs_once_and_is_charged_once_to_each_user(spend):
    built = []

    def shared():
        return cached_json("guard", "a", lambda: built.append(spend(10)))

    assert charged(shared, shared, lambda: cached_json("fit", 1, lambda: spend(2))) == [
        ("fit", 2, 1),
        ("guard", 10, 5),
    ]
    assert charged(shared) == [("guard", 10, 5)]
    assert built == [10]


def test_a_cached_stage_is_charged_with_the_stages_inside_it_whoever_built_it(spend):
    def outer():
        return cached_json("fit", 1, lambda: cached_json("guard", "a", lambda: spend(10)) + spend(4))

    outer()
    assert charged(outer) == [("fit", 4, 2), ("guard", 10, 5)]
    assert timings._now()[0] == 14
