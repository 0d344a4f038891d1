"""The tests that drive Chromium. It is a package so that they can share one browser, which ends with them."""
