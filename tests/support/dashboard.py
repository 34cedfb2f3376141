"""Two ways into the dashboard: its WSGI application, and a real `ngn ui`."""

import contextlib
import html
import re
import subprocess

from werkzeug.test import Client

from ngnd.dashboard.app import create_app
from tests.support.project import BIN


class DashboardClient:
    """A client that has followed the start-up link."""

    def __init__(self, site):
        self.app = create_app(site)
        self.client = Client(self.app)
        self.root = self.client.get(f"/?token={self.app.token}").headers["Location"]

    def get(self, path, **args):
        address = path if path.startswith("/") else self.root + path
        return self.client.get(address, **({"query_string": args} if args else {}))

    def post(self, path, **form):
        return self.client.post(self.root + path, data=form, headers={"Origin": "http://localhost"})

    def page(self, path, **args):
        response = self.get(path, **args)
        assert response.status_code == 200, response.text
        return response.text

    def pages(self, path, **args):
        """A list's first page, and each one that it leads on to."""
        page = self.page(path, **args)
        yield page
        while more := re.search(r'<a class="button" href="([^"]+)"', page):
            page = self.page(html.unescape(more[1]))
            yield page


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


@contextlib.contextmanager
def serving(*args):
    """Run `ngn ui` on a free port, and give its link and its process."""
    command = [BIN / "ngn", "ui", "--port", "0", *map(str, args)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as ui:
        try:
            link = ui.stdout.readline().strip()
            assert link, ui.stderr.read()
            yield link, ui
        finally:
            ui.terminate()
            said = ui.stderr.read()
    assert ui.returncode == 0, said
    assert "Traceback" not in said, said
    assert link.partition("token=")[2] not in said
