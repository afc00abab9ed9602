import os
import socket
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.commands import steptape_command, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def viewer(serve, marked_up):
    return serve(marked_up.path)


def test_it_listens_on_loopback_alone_and_shares_its_port_with_nobody(viewer, marked_up):
    listening = [
        line.split()[1] for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]
    ]
    assert {address for address in listening if address.endswith(f":{viewer.port:04X}")} == {
        f"0100007F:{viewer.port:04X}"
    }
    assert "--port" in steptape_command("view", marked_up.path, "--port", viewer.port, status=2).stderr


def test_every_route_needs_the_token(viewer):
    for path in ("/", "/app.js", "/app.css", "/api/run", "/api/npy"):
        for query in ("", "?token=", f"?token={viewer.token[:-1]}", f"?token={viewer.token}0", "?launch="):
            status, _, body = viewer.request(path + query)
            assert (status, viewer.token.encode() in body) == (403, False)
    status, headers, _ = viewer.request(f"/?token={viewer.token}")
    assert (status, headers["Referrer-Policy"]) == (200, "no-referrer")
    assert headers["Content-Security-Policy"].startswith("default-src 'none'")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9999", "Origin": "http://localhost:9999"}, 200),  # The near end of a tunnel.
        ({"Host": "[::1]:9999"}, 200),
        ({"Host": "site.invalid:7770"}, 403),
        ({"Host": "localhost.site.invalid"}, 403),
        ({"Origin": "http://site.invalid"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin(viewer, headers, status):
    assert viewer.request(viewer.target("run"), **headers)[0] == status


def test_it_serves_no_other_file(viewer, blown_up):
    for path in ("/../rank0.ledger", "/rank0.ledger", "/api/", f"/{__file__}"):
        assert viewer.request(f"{path}?token={viewer.token}")[0] == 404
    assert viewer.request(viewer.target("run"), method="POST")[0] == 405
    assert viewer.ask("run", path=blown_up.path, trace=blown_up.path)["steps"] == 3
    assert "no second trace" in viewer.error("run", other=1)


def test_bad_questions_get_their_cause(viewer):
    assert "rank must be a whole number" in viewer.error("run", rank=-1)
    assert "no rank 7" in viewer.error("run", rank=7)
    assert "only steps 0-2" in viewer.error("layers", pattern="*", statistic="largest", first=2**40)
    assert viewer.ask("elements", tensor="sum", row=2**62, column=2**62)["lines"][0]["cells"] == ["nan"]


def test_requests_run_side_by_side(serve, blown_up):
    viewer = serve(blown_up.path)
    with ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda step: viewer.ask("run") and viewer.ask("tensor", tensor="loss", step=step), range(96))
        assert [answer["summary"]["max"] for answer in answers] == blown_up.losses[:96]


def test_the_browser_gets_a_link_that_works_once_and_holds_no_token(serve, marked_up, tmp_path):
    browser, given = tmp_path / "browser", tmp_path / "given"
    browser.write_text(f'#!/bin/sh\necho "$1" > {given}.part && mv {given}.part {given}\n')
    browser.chmod(0o755)
    viewer = serve(marked_up.path, env=os.environ | {"BROWSER": str(browser)})
    wait_for(given.exists, "the browser")
    assert viewer.token not in given.read_text()
    target = f"/?{urllib.parse.urlsplit(given.read_text().strip()).query}"
    assert viewer.request(target)[1]["Location"] == f"/?token={viewer.token}"
    assert viewer.request(target)[0] == 403


def test_it_outlives_a_page_that_hangs_up_and_ends_cleanly(viewer):
    for route in ("check", "npy"):
        with socket.create_connection(("127.0.0.1", viewer.port)) as connection:
            connection.sendall(f"GET {viewer.target(route, tensor='sum')} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    assert viewer.ask("run")["steps"] == 3
    viewer.stop()
    assert viewer.process.returncode == 0


def test_what_is_no_trace_is_refused_at_once(marked_up, tmp_path):
    for traces in ([tmp_path], [marked_up.path, tmp_path]):
        assert "is not a trace" in steptape_command("view", *traces, status=2).stderr
