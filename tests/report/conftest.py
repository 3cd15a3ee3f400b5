from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from tests.support import needs


@pytest.fixture(scope="module")
def browse():
    """Open a file in Chromium. Any console message, dialog or request but the file's own fails the test."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=needs.program("chromium"))

        @contextmanager
        def opened(path, width=1200, **options):
            page, trouble = browser.new_page(viewport={"width": width, "height": 900}, **options), []
            page.set_default_timeout(120_000)
            page.on("console", lambda message: trouble.append(message.text))
            page.on("pageerror", lambda error: trouble.append(str(error)))
            page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
            page.goto(path.as_uri())
            yield page
            page.close()
            assert trouble == []

        yield opened
        browser.close()
