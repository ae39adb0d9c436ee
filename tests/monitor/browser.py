"""Headless Chromium for local files, with everything that would use the network turned off."""

import os
import shutil

from selenium import webdriver

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


def find():
    """The paths of the browser and its driver, or None."""
    browsers = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    paths = next(filter(None, browsers), None), shutil.which("chromedriver")
    return paths if all(paths) else None


def start(profile):
    options = webdriver.ChromeOptions()
    options.binary_location, driver = find()
    for flag in [*FLAGS.split(), f"--user-data-dir={profile}"]:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root without it
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def emulate(driver, width, scheme, height=900, scale=1, touch=False):
    driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": touch})
    metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def touch(driver, *points):
    """Put a finger on the first point, move it through the others, and lift it."""
    events = [("touchMove" if i else "touchStart", [x]) for i, x in enumerate(points)]
    for kind, fingers in [*events, ("touchEnd", [])]:
        where = [{"x": x, "y": y} for x, y in fingers]
        driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": where})
