"""A mock of the Hugging Face hub on loopback, which the real client talks to. The `hub` fixture starts one.

hub.publish("lab/tiny", folder, revision="step1000")
hub.fail(429, "generation_config.json")  # or hub.fail(503), hub.hang(), hub.delay(0.2); then hub.recover()
assert "model.safetensors" not in hub.downloads
"""

import hashlib
import http.server
import json
import re
import threading
import types
import urllib.parse
from typing import NamedTuple

from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.*))?)?")
_RESOLVE = re.compile(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Fetch(NamedTuple):
    """A request. `file` is None for the API's, and `sent` counts the bytes of a file in the answer."""

    method: str
    path: str
    file: str | None
    status: int
    sent: int


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self, cache, monkeypatch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.cache, self.log = f"http://127.0.0.1:{self.server_port}", cache, []
        self.revisions, self.commits, self.gated = {}, {}, set()
        self.faults, self.released = [], threading.Event()
        self.environment = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}
        self.environment |= dict.fromkeys(
            ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_XET"), "1"
        )
        for name, value in self.environment.items():  # for child processes
            monkeypatch.setenv(name, value)
        settings = {name: value == "1" for name, value in self.environment.items() if value in ("0", "1")}
        settings |= {"ENDPOINT": self.url, "HF_HUB_CACHE": str(cache), "HF_HUB_ETAG_TIMEOUT": 10}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        # The client's pauses between retries would add up to 23 seconds.
        monkeypatch.setattr(_http, "time", types.SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None}))
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.released.set()
        self.shutdown()
        self.server_close()

    def publish(self, name, folder, revision="main"):
        """Commits a folder's files as they are now, and returns the commit."""
        files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in sorted(folder.rglob("*")) if x.is_file()}
        commit = _digest(repr([(file, _digest(content)) for file, content in files.items()]).encode())
        self.commits[commit] = files
        self.revisions.setdefault(name, {}).update({revision: commit, commit: commit})
        return commit

    def fail(self, status, where=""):
        """Answers with this status wherever the URL's path holds `where`."""
        self.faults.append((where, status, 0))

    def delay(self, seconds, where=""):
        self.faults.append((where, None, seconds))

    def hang(self, where=""):
        self.delay(600, where)

    def recover(self):
        self.faults.clear()

    @property
    def downloads(self):
        """The files that were sent whole, in order."""
        return [x.file for x in self.log if x.file and (x.method, x.status) == ("GET", 200)]

    def handle_error(self, request, client_address):
        """A client that has stopped waiting is no fault."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        status = None
        for where, failure, seconds in list(hub.faults):
            if where in path:
                hub.released.wait(seconds)
                status = status or failure
        found = _API.fullmatch(path) or _RESOLVE.fullmatch(path)
        name, kind, revision, file = (urllib.parse.unquote(x or "") for x in found.groups()) if found else [""] * 4
        status, headers, body = (status, {}, b"") if status else self._answer(name, kind, revision or "main", file)
        sent = len(body) if (self.command, kind) == ("GET", "resolve") else 0
        hub.log.append(Fetch(self.command, path, file if kind == "resolve" else None, status, sent))
        self.send_response(status)
        for header, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, name, kind, revision, file):
        hub = self.server
        if name not in hub.revisions:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if (commit := hub.revisions[name].get(revision)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        if kind == "tree":
            listed = {x: content for x, content in files.items() if not file or x.startswith(f"{file}/")}
            tree = [{"type": "file", "path": x, "size": len(y), "oid": _digest(y)} for x, y in listed.items()]
            return (200, {}, json.dumps(tree).encode()) if tree else (404, {"X-Error-Code": "EntryNotFound"}, b"")
        if kind != "resolve":
            return (
                200,
                {},
                json.dumps({"id": name, "sha": commit, "siblings": [{"rfilename": x} for x in files]}).encode(),
            )
        if name in hub.gated:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if (content := files.get(file)) is None:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        headers |= {"ETag": f'"{_digest(content)}"', "Accept-Ranges": "bytes"}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, headers, content
        start, end = int(span[1]), min(int(span[2] or len(content)) + 1, len(content))
        if start >= len(content):
            return 416, {"Content-Range": f"bytes */{len(content)}"}, b""
        return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}, content[start:end]

    def log_message(self, *arguments):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
