"""llama-server on loopback, with one thread, for the length of a `with` block."""

import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

import httpx


@contextmanager
def llama_server(tools, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fixed = ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--cache-ram", 0, "--no-warmup"]
    command = [tools.program("llama-server"), *map(str, [*fixed, *options])]
    with TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            if not _starts(process, f"http://127.0.0.1:{port}/health"):
                log.seek(0)
                raise RuntimeError(
                    f"llama-server did not start:\n{log.read()[-2000:].decode(errors='replace')}"
                )
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def _starts(process, url):
    deadline = time.monotonic() + 120
    with httpx.Client(trust_env=False) as http:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(url).is_success:
                    return True
            time.sleep(0.1)
    return False
