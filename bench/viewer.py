"""The viewer in Chromium, on traces whose files are in the page cache. The long one takes 3.4 GB of disk."""

import contextlib
import json
import random
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from steptape.replayer import synth

STEPS, TENSORS, OPS = 100_000, 1_000, 100_000
ZOOMS = 60

# The milliseconds from `began` to the frame after the first in which `selector` matches.
_UNTIL = """([selector, began]) => new Promise(resolve => {
    const look = () => document.querySelector(selector)
        ? requestAnimationFrame(() => resolve(performance.now() - began))
        : requestAnimationFrame(look);
    look();
})"""
_PICTURE = ".answered:not(.stale) > .heat canvas"
_SHARP = ".answered:not(.stale)[aria-busy=false] > .heat canvas"
_ZOOM = """fragment => new Promise(resolve => {
    const began = performance.now();
    addEventListener("hashchange", () => setTimeout(() => resolve(began)), {once: true});
    location.hash = fragment;
})"""
_SCROLL = """async pixels => {
    const tree = document.querySelector(".tree"), times = [];
    tree.scrollTop = 0;
    for (let frame = 0; frame < 300; frame++) {
        tree.scrollTop += pixels;
        times.push(await new Promise(requestAnimationFrame));
    }
    return times.slice(1).map((time, i) => time - times[i]);
}"""


@dataclass(frozen=True)
class Overview:
    first_picture_ms: float
    sharp_picture_ms: float
    verdict_ms: float
    zooms_ms: list[float]
    sharp_zooms_ms: list[float]


@dataclass(frozen=True)
class LargeStep:
    opening_ms: float
    frames_ms: dict[int, list[float]]  # By the pixels that each scrolls.


@contextlib.contextmanager
def _viewer(program: Path, trace: str | Path) -> Iterator[tuple[Page, str, float]]:
    """A blank page, the URL, and the milliseconds that the server took to start."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium")
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        began = time.perf_counter()
        command = [str(program), "view", str(trace), "--no-browser", "--port", "0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                assert server.stdout is not None
                url = json.loads(server.stdout.readline())["url"]
                yield page, url, (time.perf_counter() - began) * 1e3
            finally:
                server.terminate()


def of_long_trace(directory: Path, program: Path) -> Overview:
    trace = synth(f"steps {STEPS}\nkeep none\ngraph nodes={TENSORS} shape=4", directory / "long").path
    openings = []
    for _ in range(5):
        with _viewer(program, trace) as (page, url, start_ms):
            page.goto(url, wait_until="commit")
            openings.append([start_ms + page.evaluate(_UNTIL, [shown, 0]) for shown in (_PICTURE, _SHARP, ".verdict")])
    zooms, sharp_zooms, chance = [], [], random.Random(0)
    with _viewer(program, trace) as (page, url, _):
        page.goto(url)
        page.wait_for_selector(".verdict")
        for zoom in range(ZOOMS):
            count = round(STEPS ** (zoom / ZOOMS))
            first = chance.randrange(STEPS - count)
            began = page.evaluate(_ZOOM, f"#/overview?first={first}&last={first + count - 1}")
            zooms.append(page.evaluate(_UNTIL, [_PICTURE, began]))
            sharp_zooms.append(page.evaluate(_UNTIL, [_SHARP, began]))
    picture, sharp, verdict = (statistics.median(times) for times in zip(*openings, strict=True))
    return Overview(picture, sharp, verdict, zooms, sharp_zooms)


def of_large_step(directory: Path, program: Path) -> LargeStep:
    trace = synth(f"steps 2\nkeep none\ngraph nodes={OPS} shape=4 streams=4", directory / "wide").path
    with _viewer(program, trace) as (page, url, _):
        page.goto(f"{url}#/step", wait_until="commit")
        opening = page.evaluate(_UNTIL, [".tree .row", 0])
        page.wait_for_selector(".graph")
        return LargeStep(opening, {pixels: page.evaluate(_SCROLL, pixels) for pixels in (120, 8000)})
