import shutil
import socket
import sys

import pytest

from rasteer.checks.sandbox import FAILED, FAULT, PASSED, TIMED_OUT, Sandbox, open_sandbox

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="running code needs POSIX")


@pytest.fixture(scope="module", params=["bubblewrap", "none"])
def sandbox(request):
    if request.param == "none":
        return Sandbox(5, 256)
    found = open_sandbox(5, 256)
    if not found.bubblewrap:
        pytest.skip("bubblewrap does not work here")
    return found


@pytest.mark.parametrize(
    ("program", "outcome"),
    [
        ("import hashlib, math\nprint('x' * 10**6)\nassert math.sqrt(4) == 2", PASSED),
        ("open('notes.txt', 'w').write('x')", PASSED),
        ("if __name__ == '__main__':\n    input()", PASSED),
        ("assert 1 == 2", FAILED),
        ("def broken(:", FAILED),
        ("input()", FAILED),
        ("print('P', flush=True)\nraise SystemExit(0)", FAILED),
        ("import os\nos._exit(0)", FAILED),
    ],
)
def test_only_a_program_that_runs_to_its_end_passes(sandbox, program, outcome):
    assert sandbox.run(program).outcome == outcome


@pytest.mark.parametrize("program", ["while True: pass", "import time\ntime.sleep(60)"])
def test_an_endless_program_is_a_time_out(sandbox, program):
    assert Sandbox(0.2, 256, sandbox.bubblewrap).run(program).outcome == TIMED_OUT


def test_memory_is_limited(sandbox):
    run = sandbox.run("bytearray(400 * 2**20)")
    assert run.outcome == FAILED or not run.memory_limited


def test_code_reaches_no_listener(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = f"import socket\nsocket.create_connection({listener.getsockname()}, 1).close()"
        assert sandbox.run(program).outcome == FAILED
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        exec(program)  # Outside the sandbox, the same code does connect.


def test_code_sees_no_variables_and_changes_no_files(sandbox, tmp_path, monkeypatch):
    file = tmp_path / "mine.txt"
    file.write_text("mine")
    monkeypatch.setenv("MY_SETTING", "mine")
    for program in (f"open({str(file)!r}, 'w')", f"os.remove({str(file)!r})", "os.environ['MY_SETTING']"):
        assert sandbox.run(f"import os\n{program}").outcome == FAILED
    assert file.read_text() == "mine"


def test_a_runner_that_cannot_start_is_a_fault_and_not_wrong_code(tmp_path):
    assert Sandbox(5, 256, str(tmp_path / "missing")).run("pass").outcome == FAULT


def test_a_process_killed_from_outside_is_a_fault(tmp_path):
    killed = tmp_path / "bwrap"
    killed.write_text("#!/bin/sh\nprintf S\nkill -9 $$\n")
    killed.chmod(0o755)
    assert Sandbox(5, 256, str(killed)).run("pass").outcome == FAULT


@pytest.mark.parametrize("installed", [False, True])
def test_missing_or_broken_bubblewrap_is_reported(tmp_path, monkeypatch, installed):
    broken = tmp_path / "bwrap"
    broken.write_text("#!/bin/sh\necho 'no namespaces' >&2\nexit 1\n")
    broken.chmod(0o755)
    monkeypatch.setattr(shutil, "which", lambda name: str(broken) if installed else None)
    found = open_sandbox(5, 256)
    assert found.bubblewrap is None
    assert ("no namespaces" if installed else "not installed") in found.notes[0]
    assert found.run("pass").outcome == PASSED
