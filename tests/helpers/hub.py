"""A stand-in for the Hub on 127.0.0.1, for the real client: downloads, uploads, tokens and broken connections."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import ModelCard

COMMIT = "c0ffee" * 6 + "0000"  # every repository's first
WRITER, READER = "hf_writer", "hf_reader"
ERROR_PAGE = b"<!DOCTYPE html>\n<html><body>" + b"<p>A gateway's apology</p>" * 100 + b"</body></html>"
# One process runs every command, since each start takes seconds.
_CLIENT = """
import contextlib, io, json, os, sys, time
import datasets
from strata.cli.main import run

datasets.config.USE_PARQUET_EXPORT = False  # that service has a host of its own
sleep = time.sleep
time.sleep = lambda seconds: sleep(min(seconds, 0.01))  # the client waits between its retries
for line in sys.stdin:
    args, os.environ["HF_TOKEN"] = json.loads(line)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = run(args) if isinstance(args, list) else exec(args)
    print(json.dumps([status, out.getvalue(), err.getvalue()]), flush=True)
"""


@dataclass
class Repo:
    first: dict = field(default_factory=dict)
    private: bool = False
    gated: bool = False

    def __post_init__(self):
        self.commits, self.branches = {COMMIT: self.first}, {"main": COMMIT}

    def files(self, revision="main"):
        return self.commits.get(self.branches.get(revision, revision))


def _entries(files):
    folders = {name.rsplit("/", 1)[0] for name in files if "/" in name}
    return [{"type": "directory", "path": name, "oid": COMMIT} for name in sorted(folders)] + [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]


class _Handler(BaseHTTPRequestHandler):
    commit = COMMIT

    def log_message(self, *_):
        pass

    def send(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        headers |= {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": self.commit}
        if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            body, status = body[int(span[1]) : int(span[2] or len(body)) + 1], 206
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def answer(self):
        self.url = urlsplit(self.path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.server.drop and re.search(self.server.drop, f"{self.command} {self.url.path}"):
            return None  # hangs up
        if self.server.outage and re.search(self.server.outage[0], f"{self.command} {self.url.path}"):
            return self.send(ERROR_PAGE, self.server.outage[1])
        if self.token not in ("", WRITER, READER):
            return self.send({}, 401, X_Error_Message="Invalid credentials in Authorization header")
        if self.command == "PUT":
            self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return self.send({})
        if self.url.path == "/api/validate-yaml":
            try:
                ModelCard(json.loads(self.body)["content"])
            except Exception as error:
                return self.send({"errors": [{"message": str(error)}]}, 400)
            return self.send({})
        return self.create() if self.url.path == "/api/repos/create" else self.in_repo()

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization'] or 'team'}/{asked['name']}"
        if self.token != WRITER or not name.startswith("team/"):
            return self.send({"error": "You don't have the rights to create a model under this namespace"}, 403)
        status = 409 if name in self.server.repos else 200
        private = asked.get("private") or asked.get("visibility") == "private"
        self.server.repos.setdefault(name, Repo({".gitattributes": b"*.safetensors filter=lfs\n"}, private))
        return self.send({"url": f"{self.server.endpoint}/{name}"}, status)

    def in_repo(self):
        pattern = r"/(?:api/)?(?:datasets/|models/)?([^/]+/[^/]+?)(?:\.git)?(?:/([^/]*)/?([^/]*)/?(.*))?"
        parts = re.fullmatch(pattern, self.url.path)
        name, action, revision, path = (unquote(part or "") for part in parts.groups()) if parts else [""] * 4
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.token):
            return self.send({}, 404 if self.token else 401, X_Error_Code="RepoNotFound")
        if action in ("preupload", "commit", "branch", "info") and self.token != WRITER:
            return self.send({"error": "Forbidden: pass `create_pr=1` as a query parameter"}, 403)
        if action == "info":
            return self.batch()
        if action == "branch":
            status = 409 if revision in repo.branches else 200
            repo.branches.setdefault(revision, repo.branches["main"])
            return self.send({}, status)
        revision = revision or "main"
        if (files := repo.files(revision)) is None:
            return self.send({}, 404, X_Error_Code="RevisionNotFound")
        self.commit = repo.branches.get(revision, revision)
        if action == "preupload":
            paths = [file["path"] for file in json.loads(self.body)["files"]]
            modes = ["lfs" if path.endswith((".safetensors", ".model", ".png")) else "regular" for path in paths]
            entries = zip(paths, modes, strict=True)
            return self.send({"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in entries]})
        if action == "commit":
            return self.make_commit(name, repo, revision)
        if action == "resolve" and repo.gated:
            return self.send({}, 403, X_Error_Code="GatedRepo")
        if action in ("", "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.send({"id": name, "sha": self.commit, "private": repo.private, "siblings": siblings})
        return self.read(files, action, path)

    def read(self, files, action, path):
        if action == "resolve" and path in files:
            if self.command == "GET":
                self.server.downloads.append(path)
            return self.send(files[path])
        if action == "paths-info":
            asked = parse_qs(self.body.decode())["paths"]
            return self.send([entry for entry in _entries(files) if entry["path"] in asked])
        if action == "tree":
            depth = ".+" if "recursive=true" in self.url.query.lower() else "[^/]+"
            pattern = f"{re.escape(path)}/{depth}" if path else depth
            if found := [entry for entry in _entries(files) if re.fullmatch(pattern, entry["path"])]:
                return self.send(found)
        return self.send({}, 404, X_Error_Code="EntryNotFound")

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.blobs:
                item["actions"] = {"upload": {"href": f"{self.server.endpoint}/lfs/{item['oid']}"}}
        return self.send({"transfer": "basic", "objects": objects})

    def make_commit(self, name, repo, branch):
        files = dict(repo.files(branch))
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "header" and (value.get("parentCommit") or self.commit) != self.commit:
                return self.send({"error": "A commit has happened since."}, 412)
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        commit = hashlib.sha1(self.body + self.commit.encode()).hexdigest()
        repo.commits[commit], repo.branches[branch] = files, commit
        return self.send({"commitOid": commit, "commitUrl": f"{self.server.endpoint}/{name}/commit/{commit}"})

    do_GET = do_HEAD = do_POST = do_PUT = answer  # noqa: N815


class Hub(ThreadingHTTPServer):
    """`drop` is a pattern of the requests, as "METHOD path", on which it hangs up.

    `outage` is such a pattern and a status, with which a gateway sends its error page.
    """

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.blobs, self.downloads, self.drop = {}, {}, [], None
        self.outage = None
        self.home, self.endpoint = home, f"http://127.0.0.1:{self.server_port}"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
            "STRATA_STORE": str(home / "store"),
        }

    def _ask(self, request, token):
        self.downloads.clear()
        print(json.dumps([request, token]), file=self.client.stdin, flush=True)
        return json.loads(self.client.stdout.readline())

    def run(self, *args, token=WRITER):
        """A command's status, its JSON and its stderr, from a process that knows only this Hub."""
        status, out, err = self._ask([*map(str, args), "--json"], token)
        return status, json.loads(out or "null"), err

    @contextmanager
    def offline(self):
        """The client has HF_HUB_OFFLINE set, and any request would fail."""
        switch = "from huggingface_hub import constants; constants.HF_HUB_OFFLINE = {}"
        self.python(switch.format(True))
        self.drop = "."
        try:
            yield
        finally:
            self.drop = None
            self.python(switch.format(False))

    def python(self, code):
        """What `code` prints in that process."""
        return self._ask(code, WRITER)[1]


@contextmanager
def serve(home):
    with Hub(home) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        try:
            with subprocess.Popen(
                [sys.executable, "-c", _CLIENT], env=hub.environment, cwd=home, **pipes
            ) as hub.client:
                yield hub
            assert hub.client.returncode == 0  # a stream that was left unfinished must not spoil the exit
        finally:
            hub.shutdown()
