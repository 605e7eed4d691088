"""examples/web in headless Chromium: digits are drawn with a mouse or a finger, and the page reads them."""

import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.support.wait import WebDriverWait

import tropc
from tests.conftest import require

EXAMPLES = Path(__file__).parents[2] / "examples"
# Each stroke is its corners, as x and y from 0 to 9.
DIGITS = [
    "50 31 23 26 38 59 78 86 83 71 50",
    "60 49",
    "22 41 60 71 73 56 28 29 59 88",
    "21 50 71 72 44 75 77 69 39 28",
    "30 15 85, 70 69",
    "80 30 24 54 76 78 59 28",
    "60 33 26 38 58 76 65 45 27",
    "10 80 49",
    "71 50 31 33 66 68 49 28 36 72 71",
    "71 50 31 23 34 54 71 65 59",
]
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --no-proxy-server --window-size=760,760"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`/web` is the example with its bundle, and `/bare` without."""
    root = tmp_path_factory.mktemp("site")
    for copy in ("web", "bare"):
        shutil.copytree(EXAMPLES / "web", root / copy, ignore=shutil.ignore_patterns("mnist"))
    tropc.compile(EXAMPLES / "mnist.onnx", "wasm", output=root / "web/mnist")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=root)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver"))) as driver:
        yield driver


def status_after_opening(browser, address):
    browser.get(address)
    status = browser.find_element("id", "status")
    WebDriverWait(browser, 60, 0.05).until(lambda _: not status.text.startswith("Loading"))
    return status.text


def draw(browser, digit, pointer, size, corner):
    """`size` and `corner` are shares of the pad's width."""
    pad = browser.find_element("id", "pad").rect
    actions = ActionBuilder(browser, mouse=PointerInput(pointer, pointer), duration=0)
    for stroke in DIGITS[digit].split(","):
        shares = np.array([list(map(int, point)) for point in stroke.split()]) / 9 * size + corner
        first, *others = (shares * pad["width"] + [pad["x"], pad["y"]]).tolist()
        actions.pointer_action.move_to_location(*first).pointer_down()
        for point in others:
            actions.pointer_action.move_to_location(*point)
        actions.pointer_action.pointer_up()
    actions.perform()


@pytest.mark.parametrize(
    ("pointer", "size", "corner"), [("mouse", 0.8, (0.1, 0.1)), ("touch", 0.3, (0.65, 0.05))]
)
def test_drawn_digits_are_read_at_any_size_and_place(browser, site, pointer, size, corner):
    assert status_after_opening(browser, f"{site}/web/").startswith("Draw")
    answer, read = browser.find_element("id", "digit"), []
    for digit in range(10):
        draw(browser, digit, pointer, size, corner)
        read.append(answer.text)
        browser.find_element("id", "clear").click()
        assert not answer.text
    assert read == list("0123456789")


def test_the_network_sees_a_digit_placed_as_in_mnist(browser, site):
    status_after_opening(browser, f"{site}/web/")
    draw(browser, 7, "mouse", 0.4, (0.05, 0.5))
    script = "return [...document.getElementById('seen').getContext('2d').getImageData(0, 0, 28, 28).data]"
    image = np.reshape(browser.execute_script(script), (28, 28, 4))[..., 0]
    assert np.count_nonzero(image.any(1)) == 20
    np.testing.assert_allclose((np.indices((28, 28)) * image).sum((1, 2)) / image.sum(), 14, atol=0.5)


def test_the_loader_works_in_a_worker(browser, site):
    script = """
        const [loader, done] = arguments;
        const source = `import { load } from "${loader}";
            postMessage((await load()).run(new Float32Array(3 * 784)).length);`;
        const blob = new Blob([source], { type: "text/javascript" });
        const worker = new Worker(URL.createObjectURL(blob), { type: "module" });
        worker.onmessage = worker.onerror = (event) => done(event.data);
    """
    browser.get(f"{site}/bare/")
    assert browser.execute_async_script(script, f"{site}/web/mnist/mnist.mjs") == 30


def test_without_its_bundle_the_page_says_how_to_compile_it(browser, site):
    assert "tropc compile examples/mnist.onnx --target wasm" in status_after_opening(browser, f"{site}/bare/")
