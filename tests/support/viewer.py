"""A real `steptape view`, and ways to ask it."""

import http.client
import json
import subprocess
import urllib.parse

from support.commands import BIN


class Viewer:
    def __init__(self, *arguments, **options):
        command = [BIN / "steptape", "view", *map(str, arguments), "--port", "0"]
        command += [] if "env" in options else ["--no-browser"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        self.printed_url = self.process.stdout.readline().strip()
        self.url = self.printed_url.partition("#")[0]
        parts = urllib.parse.urlsplit(self.url)
        self.port, self.token = parts.port, urllib.parse.parse_qs(parts.query)["token"][0]

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=30)

    def request(self, target, method="GET", **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, target, headers=headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()
        finally:
            connection.close()

    def target(self, route, **parameters):
        return f"/api/{route}?{urllib.parse.urlencode(parameters | {'token': self.token}, doseq=True)}"

    def lines(self, route, **parameters):
        return [json.loads(line) for line in self.request(self.target(route, **parameters))[2].splitlines()]

    def ask(self, route, **parameters):
        last = self.lines(route, **parameters)[-1]
        assert "answer" in last, last
        return last["answer"]

    def error(self, route, **parameters):
        return self.lines(route, **parameters)[-1]["error"]["message"]
