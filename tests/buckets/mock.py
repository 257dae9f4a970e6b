"""As much of Google Cloud Storage's JSON API as gcsfs and TensorStore use, in memory, with one bucket."""

import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)")


class Bucket(ThreadingHTTPServer):
    """gs://bucket. A request for which `refuses(method, name)` is true is forbidden."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.strays = {}, {}, []  # strays are requests for anything but storage
        self.refuses = lambda method, name: False
        self.lock, self._generations, self._counter = threading.Lock(), {}, itertools.count(1)

    def put(self, name, content):
        self.objects[name], self._generations[name] = content, next(self._counter)
        return self.described(name)

    def generation(self, name):
        return str(self._generations[name] if name in self.objects else 0)

    def described(self, name):
        fields = {"kind": "storage#object", "bucket": "bucket", "name": name, "generation": self.generation(name)}
        return fields | {"size": str(len(self.objects[name])), "updated": "2020-01-01T00:00:00.000Z"}

    def under(self, prefix):
        return {name.removeprefix(prefix): x for name, x in self.objects.items() if name.startswith(prefix)}


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def respond(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.answer(url.path, dict(parse_qsl(url.query)), body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *_):
        pass

    def answer(self, path, query, body):
        bucket = self.server
        if not (route := _ROUTE.fullmatch(path)):
            bucket.strays.append(path)
        if not route or route[1] != "bucket":
            return _error(404, "The specified bucket does not exist.")
        name = unquote(route[3]) or query.get("name", "")
        if bucket.refuses(self.command, name or query.get("prefix", "")):
            return _error(403, "The caller does not have access.")
        if not route[2]:
            return 200, {"kind": "storage#bucket", "name": "bucket"}, {}
        if not name:
            return 200, self.listing(query), {}
        if query.get("ifGenerationMatch", bucket.generation(name)) != bucket.generation(name):
            return _error(412, "The precondition did not hold.")
        if self.command in ("POST", "PUT"):
            return self.upload(name, query, body)
        if name not in bucket.objects:
            return _error(404, "No such object.")
        if self.command == "DELETE":
            del bucket.objects[name]
            return 204, b"", {}
        if query.get("ifGenerationNotMatch") == bucket.generation(name):
            return 304, b"", {}
        return self.download(name) if query.get("alt") == "media" else (200, bucket.described(name), {})

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for rest in sorted(self.server.under(prefix)):
            if "delimiter" in query and "/" in rest:
                folders.add(f"{prefix}{rest.partition('/')[0]}/")
            else:
                items.append(self.server.described(prefix + rest))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def upload(self, name, query, body):
        bucket = self.server
        if query["uploadType"] == "media":
            return 200, bucket.put(name, body), {}
        if "upload_id" not in query:
            bucket.uploads[number := str(len(bucket.uploads))] = b""
            return 200, b"", {"Location": f"http://{bucket.address}{self.path}&upload_id={number}"}
        bucket.uploads[number := query["upload_id"]] += body
        if self.headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(bucket.uploads[number]) - 1}"}
        return 200, bucket.put(name, bucket.uploads[number]), {}

    def download(self, name):
        content, headers = self.server.objects[name], {"x-goog-generation": self.server.generation(name)}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start, end = int(wanted[1]), min(int(wanted[2] or len(content)) + 1, len(content))
        if start >= len(content):
            return _error(416, "The range is not satisfiable.")
        return 206, content[start:end], headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}


def _error(status, message):
    return status, {"error": {"code": status, "message": message}}, {}
