"""The status page in Chromium."""

import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.services import coordinator_on, is_put, local_copies, s3_behind

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)


@pytest.fixture
def service(etcd, minio, s3_proxy, tmp_path):
    with coordinator_on(etcd, tmp_path, s3_behind(s3_proxy, minio), drill_schedule_cron="off") as instance:
        yield instance


@pytest.fixture
def page(service):
    """Logged in as a person would be: the browser remembers the password."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page()
        page.goto(service.url.replace("://", f"://me:{service.token}@"))
        yield page
        browser.close()


def test_the_button_saves_and_reports_and_the_page_needs_nothing_else(service, page, s3_proxy):
    complaints, urls = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(service.url)
    heading, button = page.get_by_role("heading", level=1), page.get_by_role("button", name="Save now")
    expect(heading).to_have_text("Not protected")
    button.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Saved 6 copies.")
    expect(heading).to_have_text("Protected")
    expect(page.locator("svg circle")).to_have_count(2)
    assert len(local_copies(service)) == 3

    s3_proxy.answer(403, "AccessDenied", is_put)
    button.click()
    expect(page.get_by_role("status")).to_contain_text("3 of 6 copies are not good")
    expect(heading).to_have_text("At risk")
    expect(page.locator(".failures li")).to_have_count(3)

    for scheme, colour in (("light", "rgb(244, 245, 247)"), ("dark", "rgb(16, 20, 25)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.locator("html").evaluate("root => root.scrollWidth") == 360
    assert not complaints
    assert all(url.startswith(service.url) for url in urls)


def test_markup_in_a_name_stays_text_and_an_open_tab_notices_a_dead_service(service, page):
    name = '"><img src=x onerror=alert(1)>'
    assert service.post(body={"name": name}).status == 201
    page.clock.install()
    page.reload()
    expect(page.get_by_role("rowheader")).to_contain_text(name)
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("h1")).to_have_text("Protected")
    service.kill()
    page.clock.fast_forward(61_000)
    expect(page.locator("h1")).to_have_text("Cannot tell")


def test_another_origin_cannot_save_with_the_remembered_password(service, page):
    target = f"{service.url}/v1/snapshots"

    class OtherSite(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<form method="post" action="{target}"><button>Go</button></form>'.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{other.server_port}/")
            for options in ({"mode": "no-cors"}, {"headers": {"X-Requested-With": "x"}}):
                page.evaluate(
                    "([url, options]) => fetch(url, options).then(() => {}, () => {})",
                    [target, {"method": "POST", "credentials": "include", **options}],
                )
            with page.expect_response(target) as sent:
                page.get_by_role("button").click()
            assert sent.value.status == 403  # Not 401: the browser did send the password.
        finally:
            other.shutdown()
    assert local_copies(service) == []
