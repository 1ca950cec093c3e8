"""The system's Chromium, driven by Playwright, which then needs no browser of its own."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.install import ensure_chromium

OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=ensure_chromium(), args=OFFLINE) as browser,
    ):
        yield browser
