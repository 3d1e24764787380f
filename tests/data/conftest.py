import hashlib
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from fedml_filterfl.data import cache


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Keep every test offline, and list the other hosts that it asked for."""
    asked, resolve = [], socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        if host != "127.0.0.1":
            asked.append(host)
            raise socket.gaierror("offline")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    return asked


@pytest.fixture
def caching(monkeypatch):
    """Cache even files that were written a moment ago."""
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    return cache.cache_folder()


@pytest.fixture
def server(tmp_path):
    """A loopback web server for a folder."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(
            folder=folder,
            requests=requests,
            address=f"http://127.0.0.1:{httpd.server_port}/",
            md5=lambda name: hashlib.md5((folder / name).read_bytes()).hexdigest(),
        )
        httpd.shutdown()
