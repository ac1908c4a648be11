"""The Hub's download API, as its documentation gives it, with large files on a second server."""

import hashlib
import json
import re
import urllib.parse

from support.proxy import Handler, Server

COMMIT = "c0ffee" + "0" * 34
LARGE = 1 << 20
PAGE = 2


class Files(Handler):
    def send_file(self, content):
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.server.sent += last + 1 - first
        part = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        self.reply(206, part, content[first : last + 1])


class Store(Files):
    def answer(self, _):
        self.server.tokens.add(self.headers["Authorization"])
        self.server.count += 1
        # A signature is good for a few requests.
        signed, _, path = self.path[1:].partition("/")
        if self.server.count > int(signed) + self.server.lifetime:
            return self.reply(403)
        self.send_file(self.server.files[urllib.parse.unquote(path)])


class Api(Files):
    def answer(self, _):
        hub, url = self.server, urllib.parse.urlsplit(self.path)
        hub.paths.append(url.path)
        if hub.limited > 0:
            hub.limited -= 1
            return self.reply(429, {"RateLimit": '"api";r=0;t=1'})
        prefix = "datasets/" if hub.kind == "datasets" else ""
        routes = (
            rf"/(?:api/{hub.kind}/org/repo/(revision|tree)|{prefix}org/repo/resolve)/([^/]+)/?(.*)"
        )
        found = re.fullmatch(routes, url.path)
        if not found or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        verb, revision, path = found.groups()
        if revision not in ((COMMIT, "main", "refs%2Fpr%2F1") if verb == "revision" else (COMMIT,)):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            info = {"sha": COMMIT, "lastModified": "2026-01-02T03:04:05.000Z"}
            return self.reply(200, {}, json.dumps(info).encode())
        if verb == "tree":
            return self.send_page(url)
        content = hub.files[urllib.parse.unquote(path)]
        if len(content) < LARGE:
            return self.send_file(content)
        self.reply(302, {"Location": f"{hub.store.endpoint}/{hub.store.count}/{path}"})

    def send_page(self, url):
        start = int(dict(urllib.parse.parse_qsl(url.query)).get("cursor", 0))
        rows = [{"type": "directory", "path": "unused", "oid": "0", "size": 0}] + [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in self.server.files.items()
        ]
        link = (
            f'<{self.server.endpoint}{url.path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        )
        more = {"Link": link} if start + PAGE < len(rows) else {}
        self.reply(200, more, json.dumps(rows[start : start + PAGE]).encode())


class Hub(Server):
    """It has one repository, `org/repo`."""

    def __init__(self, files, kind="models", token=None):
        super().__init__(Api)
        self.files, self.kind, self.token = files, kind, token
        self.paths, self.limited, self.sent = [], 0, 0
        self.store = Server(Store)
        vars(self.store).update(files=files, tokens=set(), count=0, sent=0, lifetime=1000)

    def __enter__(self):
        self.store.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.store.__exit__()
        super().__exit__()
