"""The status page in Chromium. With PAGE_SCREENSHOTS=DIR, the pictures of each save are left in DIR."""

import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.services import DAILY, coordinator_on, is_put, local_copies, s3_behind
from tests.support.waiting import wait_until

pytestmark = pytest.mark.browser
expect.set_options(timeout=60_000)

PHONE, DESKTOP = {"width": 375, "height": 740}, {"width": 1200, "height": 800}
BACKGROUNDS = {"light": "rgb(244, 245, 247)", "dark": "rgb(16, 20, 25)"}


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def service(etcd, minio, s3_proxy, tmp_path):
    settings = {"cluster_name": "shop-berlin", "etcd_snapshot_schedule_cron": DAILY}
    with coordinator_on(etcd, tmp_path, s3_behind(s3_proxy, minio), **settings) as instance:
        yield instance


@pytest.fixture
def page(browser, service):
    """Logged in as a person would be: the browser remembers the password. The test can skip time ahead."""
    with browser.new_context(has_touch=True, viewport=DESKTOP) as context:
        context.clock.install()
        page = context.new_page()
        page.goto(service.url.replace("://", f"://me:{service.token}@"))
        yield page


def let_it_refresh(page):
    """Skip to the page's next refresh, and wait until that has been applied."""
    page.locator("#footer").evaluate("footer => footer.dataset.old = ''")
    page.clock.fast_forward(61_000)
    expect(page.locator("#footer[data-old]")).to_have_count(0)


def check_every_screen(page, scene):
    """Check the layout at each width, and the colours of each scheme."""
    folder = os.environ.get("PAGE_SCREENSHOTS")
    for screen, size in {"": PHONE | {"width": 430}, "phone": PHONE, "desktop": DESKTOP}.items():
        page.set_viewport_size(size)
        assert page.locator("html").evaluate("root => root.scrollWidth") == size["width"]
        if (message := page.locator("#message")).inner_text():
            assert message.bounding_box()["width"] > 0.9 * size["width"]
        for scheme, colour in BACKGROUNDS.items():
            page.emulate_media(color_scheme=scheme)
            expect(page.locator("body")).to_have_css("background-color", colour)
            if folder and screen:
                page.screenshot(path=Path(folder, f"{scene}-{screen}-{scheme}.png"), full_page=True)


def test_a_good_a_failed_and_a_healed_save_on_every_screen(service, page, s3_proxy):
    complaints, urls = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(service.url)
    verdict, message = page.locator("#verdict"), page.get_by_role("status")
    button = page.get_by_role("button", name="Save now")
    expect(page.get_by_role("heading", level=1)).to_have_text("shop-berlin")
    expect(page).to_have_title("Not protected · shop-berlin")

    button.press("Enter")
    expect(message).to_have_text("Saved 6 copies.")
    expect(verdict).to_have_text("Protected")
    expect(page.locator("#sizes circle")).to_have_count(2)
    expect(page.locator("#quota li")).to_contain_text(["of 2 GiB"] * 3)
    assert len(local_copies(service)) == 3
    page.get_by_role("button", name="n1 · S3").click()
    check_every_screen(page, "good")

    s3_proxy.answer(403, "AccessDenied", is_put)
    button.click()
    expect(message).to_contain_text("3 of 6 copies are not good")
    let_it_refresh(page)
    expect(message).to_contain_text("3 of 6 copies are not good")  # It still holds.
    expect(verdict).to_have_text("At risk")
    expect(page.locator(".failures li")).to_have_count(3)
    page.get_by_role("button", name="n1 · S3 failed").click()
    check_every_screen(page, "failed")

    s3_proxy.clear()
    assert service.post().status == 201  # Not from this tab, which learns of it only by refreshing.
    wait_until(lambda: service.get("/v1/status").json()["verdict"] == "protected", "the late uploads", 120)
    let_it_refresh(page)
    expect(verdict).to_have_text("Protected")
    assert message.inner_text() == ""
    check_every_screen(page, "healed")
    assert not complaints
    assert all(url.startswith(service.url) for url in urls)


def test_a_refresh_keeps_the_readers_place_and_a_copy_can_be_copied_in_every_way(service, page):
    markup = "\"><img src=x onerror=alert('1')>"
    name = service.post(body={"name": markup}).json()["snapshots"][0]["name"]
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size(PHONE)
    page.goto(service.url)
    copy = service.get("/v1/status").json()["rounds"][0]["copies"][0]
    page.get_by_role("button", name="n1 · Disk").press("Enter")
    panel = page.locator(".panel:visible")
    expect(panel).to_contain_text(markup)
    expect(page.locator("img")).to_have_count(0)
    assert markup in name

    def clipboard():
        return page.evaluate("(window.realClipboard ?? navigator.clipboard).readText()")

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(panel.get_by_label("Copy the name")).to_have_text("Copied")
    assert clipboard() == copy["name"]
    panel.get_by_label("Copy the location").click()
    expect(panel.get_by_label("Copy the location")).to_have_text("Copied")
    assert clipboard() == copy["location"]
    # As over plain HTTP to another host. Browsers trust loopback, so it has to be taken away here.
    page.evaluate("window.realClipboard = navigator.clipboard; delete Navigator.prototype.clipboard")
    last = panel.get_by_label("Copy the restore command")
    last.tap()
    expect(last).to_have_text("Copied")
    assert clipboard() == copy["restore_command"]

    last.focus()
    panel.locator("code").first.evaluate("code => getSelection().selectAllChildren(code)")
    top = last.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0
    assert service.post().status == 201  # A new round appears above the open copy.
    let_it_refresh(page)
    expect(page.locator(".round")).to_have_count(2)
    expect(last).to_be_focused()
    assert page.evaluate("String(getSelection())") == copy["name"]
    assert last.bounding_box()["y"] == pytest.approx(top, abs=1)
    expect(page.get_by_role("button", expanded=True)).to_have_count(1)


def test_a_save_from_elsewhere_shows_its_progress_and_older_rounds_are_a_link_away(service, page, s3_proxy):
    for _ in range(11):
        assert service.post(body={"nodes": ["n2"]}).status == 201
    uploads = s3_proxy.hold(is_put)
    assert service.post(body={"wait": False}).status == 202
    page.goto(service.url)
    expect(page.get_by_role("progressbar")).to_have_count(3)
    expect(page.locator("#progress li").first).to_contain_text(re.compile(r"read [\d.]+ KiB of .* uploaded"))
    uploads.release()
    expect(page.get_by_role("status")).to_have_text("Saved 6 copies.")
    expect(page.get_by_role("progressbar")).to_have_count(0)

    def shown():
        return {row.get_attribute("id") for row in page.locator(".round").all()}

    newest = shown()
    page.get_by_role("link", name="Older rounds").click()
    expect(page.get_by_role("link", name="Newest rounds")).to_be_visible()
    let_it_refresh(page)
    assert len(newest | shown()) == 12 and shown() and not newest & shown()


def test_a_failed_hold_is_shown_also_beside_a_failed_optional_store(service, page, s3_proxy):
    service.stop()
    lost = {"name": "far", "url": (service.config_file.parent / "not-mounted").as_uri(), "required": False}
    service.settings["destinations"] = [lost]
    service.start()
    s3_proxy.answer(403, "AccessDenied", lambda one: is_put(one) and ".hold." in one.path)
    uploads = s3_proxy.hold(lambda one: is_put(one) and ".hold." not in one.path)
    assert service.post(body={"wait": False, "hold": "7d"}).status == 202
    page.goto(service.url)
    message = page.get_by_role("status")
    expect(message).to_have_text("Saving…")
    uploads.release()
    expect(message).to_contain_text("Saved 6 copies. Their verification or hold failed: cannot hold s3://")
    expect(message).to_have_class("bad")


def test_an_open_tab_tells_a_dead_service_from_a_changed_password(service, page):
    assert service.post().status == 201
    page.goto(service.url)
    verdict, meaning = page.locator("#verdict"), page.locator("#meaning")
    expect(verdict).to_have_text("Protected")
    service.kill()
    page.get_by_role("button", name="Save now").click()
    expect(page.get_by_role("status")).to_contain_text("The save is not confirmed")
    assert verdict.inner_text() == "Cannot tell"  # At once, not at the next refresh.
    expect(meaning).to_contain_text("does not answer")
    expect(page).to_have_title("Cannot tell · shop-berlin")

    service.start()
    let_it_refresh(page)
    expect(verdict).to_have_text("Protected")
    expect(page.locator("#message")).to_be_empty()

    service.stop()
    service.settings["api-token"] = "another-token-of-enough-length"
    service.start()
    page.clock.fast_forward(61_000)
    expect(meaning).to_contain_text("The password is no longer accepted")
    expect(verdict).to_have_text("Cannot tell")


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
