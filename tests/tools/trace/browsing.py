"""Headless Chromium with no network."""

import shutil

import pytest


def start():
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    chromedriver = shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (
        "--headless=new",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(flag)
    browser = webdriver.Chrome(options, webdriver.ChromeService(chromedriver))
    browser.implicitly_wait(30)
    return browser


class Page:
    def __init__(self, browser, path, width=1200, height=1400, scheme="light"):
        self.browser = browser
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        browser.get(path.as_uri())
        self.find("#timeline path")

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def evaluate(self, expression):
        return self.browser.execute_script(f"return {expression}")

    def findings(self, tone=""):
        """Each one's text, by its title."""
        chosen = ".finding" + (tone and f".{tone}")
        return dict(zip(self.texts(f"{chosen} h3"), self.texts(f"{chosen} p"), strict=True))

    def tiles(self):
        return dict(zip(self.texts(".tile > :first-child"), self.texts(".figure"), strict=True))
