"""Running `rasteer.review` behind its page, as a user's browser finds it."""

import shutil
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Queue
from threading import Thread
from unittest.mock import patch

import httpx

import rasteer

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Running:
    """`ticket` is the address that the browser was given, and `address` is where that led."""

    def __init__(self, ticket, result):
        self.ticket, self._result, self.http = ticket, result, httpx.Client(trust_env=False, timeout=60)
        self.address = str(self.http.get(ticket, follow_redirects=True).url)

    def state(self):
        return self.http.get(self.address + "state").json()

    def act(self, name, step=None, **details):
        action = {"step": self.state()["step"] if step is None else step, "name": name, **details}
        return self.http.post(self.address + "act", json=action)

    def finish(self):
        with suppress(httpx.TransportError):
            self.act("finish")
        return self._result.result(60)


@contextmanager
def running(*arguments, **options):
    opened, result = Queue(), Future()

    def run():
        try:
            result.set_result(rasteer.review(*arguments, **{"port": 0} | options))
        except Exception as error:  # noqa: BLE001  The test's thread raises it.
            result.set_exception(error)
            opened.put(None)

    with patch.dict("os.environ", DISPLAY=":0"), patch("webbrowser.open", lambda url: not opened.put(url)):
        Thread(target=run, daemon=True).start()
        page = Running(opened.get(timeout=120) or result.result(), result)
    try:
        yield page
    finally:
        page.finish()
        page.http.close()
