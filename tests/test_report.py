"""Reports, as a browser shows them."""

import os
from pathlib import Path

import pytest
from support import audits
from support.browser import FAULTS, chromium, figures, opened, rows, section
from support.command import Tender
from support.feeds import served
from support.jobs import python, run
from support.plans import EXAMPLES
from support.pools import DAY, age, apply_settings, put, put_checkpoint
from support.trees import noise

MB = 1_000_000
ODD = "sweep/<img src=x>&\"'#?%20+é"
UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "PB": 1e15}
UNITS |= {"s": 1, "min": 60, "h": 3600}

# It saves the steps that it is given, and then fails if the first was 1000.
JOB = """
import os, pathlib, subprocess, sys, time, tender
from support.pools import checkpoint
from support.servers import wait_until
from support.trees import write
for saved in pathlib.Path("out").glob("checkpoint-4000/*"):
    saved.read_bytes()
for step in map(int, sys.argv[2:]):
    with tender.waiting("data"):
        time.sleep(0.1)
    with tender.waiting("checkpoint"):
        write(pathlib.Path(f"out/checkpoint-{step}"), checkpoint(step, 1_000_000))
        time.sleep(0.05)
    ask = ["tender", "ls", f"{sys.argv[1]}@step={step}"]
    wait_until(lambda: subprocess.run(ask, capture_output=True).returncode == 0, "the save")
time.sleep(0.3)
sys.exit(sys.argv[2] == "1000")
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A pool with a past, a restarted run and a rule that is due, and one page of each kind."""
    folder = tmp_path_factory.mktemp("lab")
    tender = Tender(folder, TENDER_POOL=str(folder / "pool"))
    tender("init")
    tiers = "[tier.home]\nusd_per_tb_month = 900000\n"
    tiers += f'[tier.cold]\nurl = "{folder}/cold"\nusd_per_tb_month = 100000\n'
    apply_settings(tender, tiers)
    put(tender, "corpus", {"a": noise(6 * MB, 1)})
    for step in range(1, 8):
        put_checkpoint(tender, "forgotten", step, MB)
    age(folder / "pool", 70 * DAY)
    root = Path(__file__).parents[1]
    variables = {"PYTHONPATH": f"{root}/tests{os.pathsep}{root}/python"}
    options = ("--gpus=64", "--gpu-price=400", "--keep=last=4,log", "--keep-optimizer=last=2")
    for steps, status in (("1000 2000 3000 4000", 1), ("6000 7000 8000 9000", 0)):
        job = python(JOB, ODD, *steps.split())
        tender(*run(*options, name=ODD), *job, variables=variables, status=status)
    move = '[[rule]]\nname = "corpus"\nmove = { to = "cold", after = "160d" }\n'
    apply_settings(tender, tiers + move)
    sizes = {"model.safetensors": 14 * 10**12, "optimizer.pt": 56 * 10**12, "trainer_state.json": 9}
    listed = [
        (f"<b>{run}</b>/checkpoint-{step}/{name}", size, 200 - step // 100, "STANDARD")
        for run in ("sft", "a run with a long name/" * 4)
        for step in range(500, 6000, 500)
        for name, size in sizes.items()
    ]
    (folder / "inventory.csv").write_text(audits.inventory(listed))
    tender("report", "-o", "pool.html")
    tender("report", ODD, "-o", "run.html")
    tender("report", "audit", "inventory.csv", "--price=23/TB", "--read=0", "-o", "audit.html")
    tender("report", "plan", EXAMPLES / "cluster.toml", "-o", "plan.html")
    return tender


def page_of(browser, lab, kind, **options):
    return opened(browser, (lab.folder / f"{kind}.html").as_uri(), **options)


def amount(text):
    number, _, unit = text.removeprefix("$").replace(",", "").partition(" ")
    return pytest.approx(float(number) * UNITS.get(unit, 1), rel=0.01, abs=0.011)


@pytest.mark.parametrize("kind", ["pool", "run", "audit", "plan"])
def test_a_page_reads_well_anywhere(browser, lab, kind):
    papers = set()
    for width, scheme in ((1200, "light"), (360, "dark")):
        viewport = {"width": width, "height": 800}
        with page_of(browser, lab, kind, viewport=viewport, color_scheme=scheme) as page:
            assert page.evaluate(FAULTS) == []
            assert page.locator("h2").first.inner_text() == "What to do"
            assert page.locator(".figures").bounding_box()["y"] < 400
            assert page.locator("img, script, main b:not(.track b)").count() == 0
            paper = "getComputedStyle(document.body).backgroundColor"
            papers.add(page.evaluate(paper))
            page.emulate_media(media="print")
            assert page.evaluate(paper) == "rgb(255, 255, 255)"
    assert len(papers) == 2


def test_a_pool_has_the_figures_of_cost_and_advise(browser, lab):
    cost, advice = lab.json("cost", "--by=month"), lab.json("advise")
    with page_of(browser, lab, "pool") as page:
        shown = figures(page)
        assert cost["total_usd"] == amount(shown["Storage so far"])
        assert cost["idle_usd"] == amount(shown["Idle GPUs"])
        assert advice["projected_usd"] == amount(shown["Next 12 months"])
        avoidable = advice["storage_saving_usd"] + advice["idle_saving_usd"]
        assert avoidable == amount(shown["Avoidable"])
        assert advice["findings"][0]["title"] in page.locator(".actions li").first.inner_text()
        months = rows(section(page, "Cost by month"))
        assert {row["month"]: row["usd"] for row in cost["rows"]} == {
            month: amount(cells[0]) for month, cells in months.items()
        }
        heights = section(page, "Cost by month").locator(".columns > div")
        drawn = heights.evaluate_all(
            "all => all.map(column => [...column.querySelectorAll('i')]"
            ".reduce((sum, part) => sum + part.offsetHeight, 0))"
        )
        usd = [row["usd"] for row in cost["rows"]]
        assert [height / max(drawn) for height in drawn] == pytest.approx(
            [each / max(usd) for each in usd], abs=0.04
        )


def test_the_projection_is_what_tidying_then_leaves(browser, lab, tmp_path):
    with page_of(browser, lab, "pool") as page:
        tiers = rows(section(page, "Bytes by tier"))
    held = {row["tier"]: row["held_bytes"] for row in lab.json("cost", "--by=tier")["rows"]}
    assert (held["home"], tiers["cold"][0]) == (amount(tiers["home"][0]), "0 B")
    plan = lab.json("tidy", "--empty-trash")["plan"]
    assert plan["freed_bytes"] > 3 * MB
    assert amount(tiers["cold"][2]) == 6 * MB
    assert held["home"] - plan["freed_bytes"] - 6 * MB == amount(tiers["home"][2])


def test_a_run_has_its_bill_its_time_and_its_checkpoints(browser, lab):
    bill = lab.json("cost", ODD)
    waits = bill["waits"]
    with page_of(browser, lab, "run") as page:
        assert page.locator("h1").inner_text() == ODD
        spent = rows(section(page, "Its bill"))["Spent on storage so far"]
        assert bill["storage_usd"] == amount(spent[1])
        assert "forgotten" not in page.content()

        time = section(page, "Where its time went")
        assert [track.locator("b").count() for track in time.locator(".track").all()] == [4, 4]
        spent = {kind: amount(cells[0]) for kind, cells in rows(time).items()}
        assert spent["Waiting on data"] == waits["data"]["storage_seconds"]
        assert spent["Saving"] == waits["checkpoint"]["seconds"]
        assert spent["Work lost to a restart"] == waits["lost_progress"]["seconds"]
        total = sum(each.expected for each in spent.values())
        assert total == pytest.approx(bill["compute"]["seconds"], abs=0.05)

        marks = page.locator(".marks i").evaluate_all("all => all.map(mark => mark.title)")
        fates = [mark.rpartition(": ")[2] for mark in marks]
        assert fates == 2 * ["weights kept"] + 2 * ["removed"] + 2 * ["weights kept"] + 2 * [
            "kept whole"
        ]
        assert "keeps 6 of 8, by keep last=4,log" in page.locator(".strip").inner_text()


def test_an_audit_and_a_plan_have_the_figures_of_their_commands(browser, lab):
    audit = lab.json("audit", "inventory.csv", "--price=23/TB", "--read=0")
    with page_of(browser, lab, "audit") as page:
        assert audit["total_bytes"] == amount(figures(page)["Size"])
        waste = sum(finding["usd_per_month"] for finding in audit["findings"])
        assert waste == amount(figures(page)["Avoidable"])
        assert "<b>sft</b>" in section(page, "Where the bytes are").inner_text()
    planned = lab.json("plan", EXAMPLES / "cluster.toml")
    with page_of(browser, lab, "plan") as page:
        assert planned["budget"]["storage_usd"] == amount(figures(page)["Storage"])
        labels = section(page, "Which storage").locator(".label").all_inner_texts()
        assert labels == [option["title"] for option in planned["options"]]
        assert page.pdf().count(b"/Type /Page\n") <= 4


def test_serve_shows_the_same_pages_live(browser, tender):
    put(tender, "first", {"a": b"a"})
    with served(tender, "--token=se:cret") as url:
        with browser.new_context() as stranger:
            assert stranger.request.get(url).status == 401
        login = {"username": "anyone", "password": "se:cret"}
        with opened(browser, url, http_credentials=login) as page:
            assert "holds 1 version," in page.content()
            tender(*run(name=ODD), *python("open('out/log', 'w').write('x')"))
            page.reload()
            page.get_by_role("link", name=ODD).first.click()
            assert page.locator("h1").inner_text() == ODD
            assert figures(page)["Idle GPUs"] == "unknown"
            page.get_by_role("link", name="The whole pool").click()
            assert "holds 2 versions," in page.content()
            assert page.request.get(f"{url}/?run=absent").status == 404
            assert page.request.get(f"{url}/metrics").status == 401


def test_an_empty_pool_and_bad_places(tender):
    assert tender.json("report")["path"] == "report.html"
    assert "Nothing was found" in tender("report", "-o", "-").stdout
    assert "no run named absent" in tender("report", "absent", status=1).stderr
    assert "no run named plan" in tender("report", "--", "plan", status=1).stderr
    assert "is a folder" in tender("report", "-o", "pool", status=1).stderr
    (tender.folder / "plan.toml").write_text('dataset.size = "1 TB"')
    assert "plan file" in tender("report", "plan", "plan.toml", "-o", "plan.toml", status=2).stderr
