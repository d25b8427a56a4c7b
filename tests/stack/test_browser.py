"""The built-in `browser` template, driven by Playwright from outside."""

import asyncio

import pytest
from playwright.async_api import async_playwright

from tests.support.manual import Reader, example


@pytest.mark.timeout(1200)
@pytest.mark.long
async def test_chromium_is_built_on_first_use_and_obeys_a_terminating_rule(
    stack, debian, internet, tmp_path
):
    options = ("--template", "browser", "--allow", "GET api.test/open")
    created = await asyncio.to_thread(stack.skerry, "create", *options)
    assert created.returncode == 0, created.stderr.decode()[-3000:]
    assert b"Setting up chromium" in created.stderr
    with (
        stack.client.get(created.stdout.decode().strip()) as box,
        box.ports.forward(9222) as forward,
    ):
        async with async_playwright() as playwright:
            # An emulated browser is slow, and the test has a limit of its own.
            browser = await playwright.chromium.connect_over_cdp(forward.url, timeout=0)
            page = await browser.new_page()
            page.set_default_timeout(0)
            response = await page.goto("https://api.test/open")
            assert await page.inner_text("body") == "hello from api.test\n"
            assert "Skerry" in (await response.security_details())["issuer"]
            assert "HeadlessChrome" in internet.site.last("/open").headers["user-agent"]
            with internet.seeing_no_request():
                assert (await page.goto("https://api.test/closed")).status == 403

    program = example("browser.md", "playwright").changing("example.com", "example.test")
    program = program.changing("page.title()", "page.inner_text('body')")
    program = program.changing("    page.goto", "    page.set_default_timeout(0)\n    page.goto")
    printed = await asyncio.to_thread(Reader(tmp_path, stack.env).runs_python, program)
    assert printed.strip() == "hello from example.test"
    stack.ok("template", "rm", "browser")
