import html
import re
import subprocess
import threading
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from agentstated import config
from agentstated.archive.archive import Archive
from agentstated.archive.codec import Codec
from agentstated.archive.records import Entry, Skip
from agentstated.review.conversation import Conversation
from agentstated.stores.folder import FolderStore
from agentstated.web.app import make_app
from agentstated.web.server import Server
from agentstated.web.standalone import write_page
from tests.rig.product import EXECUTABLE
from tests.rig.recordings import WORK, Recording, Worker

# Whatever gets through asks the viewer's own port for /leak, or marks the page.
ACTIVE = "<script>document.title='ran'</script><img src=/leak onerror=\"document.title='ran'\">"
MARKDOWN = f"{ACTIVE}\n\n![x](/leak) [y](javascript:document.title='ran') **bold**\n\n|a|\n|-:|\n|b|"
SVG = b"""<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"><image href="/leak"/>
<script>fetch('/leak')</script></svg>"""


class Client:
    def __init__(self, url):
        self.url, address = url, urlsplit(url)
        self.port, self.root, self.cookie = address.port, "", ""
        self.greeting = self.get(f"/?{address.query}")
        self.root, self.cookie = self.greeting.headers["Location"], self.greeting.headers["Set-Cookie"]

    def get(self, path, method="GET", **headers):
        connection = HTTPConnection("127.0.0.1", self.port)
        target = path if path.startswith("/") else self.root + path.removeprefix("./")
        connection.request(
            method, target.partition("#")[0], headers={"Cookie": self.cookie.split(";")[0], **headers}
        )
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response


@pytest.fixture
def archive(tmp_path):
    return Archive(FolderStore(str(tmp_path / "store")), Codec())


@pytest.fixture
def rec(archive):
    return Recording(archive)


@pytest.fixture
def viewer(archive, tmp_path):
    settings = config.load(None, {"store": str(tmp_path / "store"), "state_dir": str(tmp_path / "state")})
    with Server(make_app(archive, settings)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield Client(server.url)
        server.shutdown()


@pytest.fixture(scope="module")
def browser(require):
    from playwright.sync_api import sync_playwright

    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require("chromium"), args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.endswith("/leak") and faults.append(request.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def hostile(rec):
    files = {f"work/{name}": MARKDOWN.encode() for name in ("a.md", "a.html", '<img src=x>"%0D%0A%FF é.txt')}
    files |= {"work/a.svg": SVG, "work/link": Entry("artifact", 0o777, 0, "link", target=ACTIVE)}
    files["work/log"] = rec.entry_for(b"\0****", masked=("API_KEY",))
    lines = rec.prompt(MARKDOWN), rec.reply(MARKDOWN), rec.tool(ACTIVE, ACTIVE, file_path=f"/{ACTIVE}")
    facts = {"title": ACTIVE, "tags": {ACTIVE: ACTIVE}, "gaps": {"abc": ACTIVE}}
    rec.commit(*lines, files=files, skipped={"work/.env": Skip(ACTIVE)}, close=True, **facts)


def links(response):
    return [html.unescape(link) for link in re.findall(r'href="(\./[^"]*)"', response.text)]


def test_only_reads_with_the_cookie_and_a_loopback_name_get_in(viewer):
    assert viewer.get("./").status == viewer.get("./", Host="localhost:9").status == 200
    refused = [
        viewer.get("./", Cookie=""),
        viewer.get("./", Cookie="agentstated=wrong\xe9"),
        viewer.get("./static/viewer.css", Cookie=""),
        viewer.get("/?token=wrong%FF", Cookie=""),
        viewer.get("./", Host="localhost.example"),
        viewer.get(f"/?{urlsplit(viewer.url).query}", Host="rebound.example"),
    ]
    assert {response.status for response in refused} == {403}
    assert viewer.get("./", "POST").status == 405
    assert viewer.cookie.endswith(f"; Path={viewer.root}; HttpOnly; SameSite=Strict")
    for response in (*refused, viewer.get("./"), viewer.get("./nowhere")):
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
        assert response.headers["X-Content-Type-Options"] == "nosniff"
        assert response.headers["Referrer-Policy"] == "no-referrer"


def test_every_link_works_and_no_page_holds_an_agents_markup(viewer, hostile, archive):
    fork = Recording(archive, workspace="intruder")
    fork.commit(fork.prompt("other"))
    pending, seen = ["./", "./?q=bold"], {}
    while pending:
        if (link := pending.pop()) not in seen:
            seen[link] = response = viewer.get(link)
            assert response.status in (200, 303), link
            if link.startswith("./raw"):
                name = response.headers["Content-Disposition"]
                assert re.fullmatch(r"attachment; filename=\"[\w.-]+\"; filename\*=UTF-8''[\w.%-]+", name)
                assert "sandbox" in response.headers["Content-Security-Policy"]
                assert "html" not in response.headers["Content-Type"]
            else:
                assert not re.search(r'<script>|<img src=[/x]|href="javascript', response.text), link
                pending += [response.headers["Location"]] if response.status == 303 else links(response)
    everything = "".join(response.text for response in seen.values())
    assert all(text in everything for text in ("masked: API_KEY", "Gap.", "Foreign branch.", "claude-test"))


def test_bad_addresses_get_an_explanation(viewer, hostile):
    bad = ["session", "session?id=none", "session?id=s&at=9", "session?id=s&start=x", "?skip=-1"]
    bad += ["file?id=s&path=/etc", "raw?id=s&path=work/link", "changes?id=s&base=7", "then?id=s&path=x"]
    bad += ["session?id=%FF", "file?id=s&path=work/../x", "then?id=s&path=/a&began=nan"]
    for address in bad:
        response = viewer.get(address)
        assert response.status in (400, 404), address
        assert "Cannot show this page" in response.text


def test_a_read_does_not_lead_to_the_edit_just_after_it(viewer, rec):
    rec.commit(rec.prompt("go"), files={"work/100%25.txt": b"read"})
    rec.reply("a second later")
    edited = rec.entry_for(b"edited", mtime_ns=rec.now * 10**9 + 20_000_000)
    rec.commit(files={"work/100%25.txt": edited})
    link = viewer.get(f"then?id=s&path={WORK}/100%2525.txt&began={rec.now}").headers["Location"]
    assert "at=1" in link
    assert '"what">100%.txt' in viewer.get(link).text


def test_search_finds_titles_and_content(viewer, archive):
    for name, title, text in (("a", "Needle work", "x"), ("b", "Other", "a needle"), ("c", "Third", "y")):
        rec = Recording(archive, name)
        rec.commit(rec.prompt(text), title=title, close=True)
    assert {link for link in links(viewer.get("?q=needle")) if "session?id=" in link} == {
        "./session?id=a",
        "./session?id=b",
    }


def test_paging_covers_the_conversation_once(viewer, rec):
    rec.commit(*(rec.reply(f"event-{n}") for n in range(400)), close=True)
    for link, label, order in (("session?id=s", "Later", 1), ("session?id=s&tail=1", "Earlier", -1)):
        pages = []
        while link:
            text = viewer.get(link).text
            pages.append(re.findall(r"event-(\d+)", text))
            link = (found := re.search(f'href="([^"]*)">{label}<', text)) and html.unescape(found[1])
        assert [int(n) for page in pages[::order] for n in page] == list(range(400))


def test_what_an_agent_wrote_neither_runs_nor_loads(viewer, hostile, page, archive, tmp_path):
    page.goto(viewer.url)
    assert "token" not in page.url
    assert page.evaluate("document.cookie") == ""
    root, session, exported = page.url, archive.session("s"), Path(tmp_path, "s.html")
    with exported.open("wb") as output:
        write_page(Conversation(session, session.state(session.branch().head)), output)
    for url in (f"{root}session?id=s", f"{root}file?id=s&path=work/a.md", exported.as_uri()):
        page.goto(url)
        assert page.title() != "ran"
        assert page.locator(".prose strong").first.inner_text() == "bold"
        assert page.locator(".prose :is(img, script, a)").count() == 0
        assert page.evaluate("getComputedStyle(document.body).margin") == "0px"
    page.goto(f"{root}file?id=s&path=work/a.svg")
    assert page.locator(".preview img").evaluate("image => image.naturalWidth") == 7
    with page.expect_download() as download:
        page.click("text=Download")
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == ("a.svg", SVG)


def test_a_path_leads_to_the_file_as_it_was_and_the_timeline_moves_it(viewer, rec, page):
    for version in ("one", "two", "three"):
        rec.commit(rec.tool("Write", file_path=f"{WORK}/a.txt", content=version))
        # The file is captured a checkpoint after the call that wrote it.
        rec.commit(files={"work/a.txt": version.encode() + b"\n"})
        rec.commit(rec.tool("Read", file_path=f"{WORK}/a.txt"))
    page.goto(viewer.url)
    page.click("a.title")
    for link in page.locator("summary a.path").all()[3:1:-1]:
        assert viewer.get(link.get_attribute("href")).headers["Location"].startswith("./file?id=s&at=5&")
    link.click()
    assert page.inner_text(".code") == "two"
    page.click("text=Last change")
    assert page.locator(".diff :is(.added, .removed)").all_inner_texts() == ["-one", "+two"]
    page.locator("[type=range]").fill("9")
    page.wait_for_selector(".added:text('+three')")


def test_a_live_session_updates_and_keeps_what_is_open(viewer, rec, page):
    rec.commit(rec.tool("Bash", "some output", command="ls"))
    page.goto(viewer.url)
    page.click("a.title")
    page.click("summary")
    rec.commit(rec.reply("All done"), close=True)
    page.wait_for_selector("text=All done")
    assert page.is_visible("text=some output")
    assert page.locator(".chip.live").count() == 0


def test_the_command_serves_until_stopped_and_logs_no_token(cli):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([EXECUTABLE, "web"], env=cli.environment(), **pipes) as process:
        try:
            client = Client(process.stdout.readline().strip())
            assert "no sessions yet" in client.get("./").text
            assert cli("web", "--port", client.port).returncode == 2
        finally:
            process.terminate()
        assert client.url.partition("=")[2] not in process.stderr.read()
    assert process.returncode == 0


PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def test_from_a_search_hit_and_a_line_to_the_call_and_its_commands(archive, viewer, page):
    work = Worker(archive).start("first prompt", f=b"a\nb\n")
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    work.call("sed -i s/b/c/ f", work.tool("Bash", "a needle", error=True), f=b"a\nc\n")
    work.commit(
        work.prompt([picture]), files={"work/.git/index": work.version(".git/index", b"x")}, close=True
    )
    page.goto(viewer.url)
    page.fill("[name=q]", "needle")
    page.press("[name=q]", "Enter")
    page.click(".hit")
    assert "a needle" in page.inner_text(".step:target .inside")
    assert page.eval_on_selector(".attached", "image => image.decode().then(() => image.naturalWidth)") == 1
    for name, count in (("Errors", 1), ("Prompts", 2)):
        page.click(f".filters >> text={name}")
        page.wait_for_selector(f".filters [aria-current] >> text={name}")
        assert page.locator(".step").count() == count
    page.click(".tabs >> text=Changes")
    assert page.inner_text(".bar b") == "1 file changed" and "+1 \u22121" in page.inner_text("section .bar")
    page.click("section .bar a")
    page.click("#L2 a.author")
    assert page.inner_text(".step:target .number") == "2"
    assert "agentstated fork s --before 2" in page.inner_text(".step:target .inside")
