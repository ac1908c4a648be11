"""Teams, chargeback and budgets in dollars."""

import json
import re
import time

import pytest
from support.feeds import ask, served
from support.jobs import python, run
from support.pools import apply_settings, put
from support.trees import noise

MB = 1_000_000
# A megabyte costs $1,000 a month.
PRICE = '[price.dear]\nstorage = 1000\nunit = "MB"\n[tier.home]\nprice = "dear"\n'
TEAMS = '[team.vision]\nnames = "vision/"\n{}\n[team.\'a "b"\']\nowners = ["bob"]\n'
# Less than the first second of a megabyte.
SPENT = "budget = 0.0001"


@pytest.fixture
def lab(tender):
    apply_settings(tender, PRICE + TEAMS.format(""))
    put(tender, "vision/unread", {"a": noise(2 * MB, 1)})
    put(tender, "other/unread", {"a": noise(MB, 2)})
    job = python("import os; open('out/model.bin', 'wb').write(os.urandom(100_000))")
    tender(*run(name="vision/sft"), *job, variables={"TENDER_OWNER": "bob"})
    tender(*run(name="nlp", out="out"), "true", variables={"TENDER_OWNER": "bob"}, cwd=tender.home)
    time.sleep(1)
    return tender


def test_a_team_pays_for_its_names_and_then_for_its_owners(lab):
    rows = lab.json("cost", "--by", "team,project")["rows"]
    payers = {(row["team"], row["project"]) for row in rows}
    assert payers >= {("vision", "vision"), ('a "b"', "nlp"), (None, "other")}
    assert ('a "b"', "vision") not in payers
    own = lab.json("cost", "--team", "vision", "--by", "project")["rows"]
    assert [row["project"] for row in own] == ["vision"]
    assert "did you mean `vision`" in lab("cost", "--team", "visoin", status=1).stderr


@pytest.mark.parametrize("key", ["run", "project", "owner", "team"])
def test_the_unallocated_row_is_the_footers(lab, key):
    cost = lab.json("cost", "--by", key)
    assert cost["unallocated_usd"] == pytest.approx(
        sum(row["usd"] for row in cost["rows"] if row[key] is None)
    )
    text = lab("cost", "--by", key).stdout
    assert re.search(r"\(unallocated\) +(\S+)", text)[1] + " is unallocated" in text


def test_a_prefix_pays_for_its_data_that_no_run_has_read(lab):
    names = {row["name"] for row in lab.json("cost", "vision/", "--by", "name")["rows"]}
    assert "vision/unread" in names and "other/unread" not in names
    bills = lab.json("cost", "vision/")
    assert bills["unallocated_usd"] > 10 * bills["runs"][0]["storage_usd"]
    assert "(data that no run read)" in lab("cost", "vision/").stdout
    assert [row["name"] for row in lab.json("cost", "other/")["rows"]] == ["other/unread"]


def test_an_overrun_shows_everywhere_and_fails_the_check(lab):
    assert "no budget" in lab("cost", "--check", status=1).stderr
    apply_settings(lab, PRICE + TEAMS.format("budget = '$1,000,000'"))
    assert lab.json("cost", "--check")["ok"] and not lab("status").stderr
    apply_settings(lab, PRICE + TEAMS.format(SPENT) + "[pool]\nbudget = 1000000")
    checked = lab.json("cost", "--check", "spent", status=3)
    assert [(row["team"], row["over"]) for row in checked["budgets"]] == [
        (None, False),
        ("vision", True),
    ]
    assert "over budget" in lab("cost").stdout
    assert "the team vision has spent" in lab("status").stderr
    assert "The team vision has spent" in lab("report", "-o", "-").stdout
    assert "has spent" not in lab("report", "-o", "-", "--team", 'a "b"').stdout


def test_a_month_that_is_on_course_to_go_over_fails_only_the_forecast(lab):
    apply_settings(lab, PRICE + TEAMS.format("budget = 1"))
    [row] = json.loads(lab("cost", "--check", "--json", status=None).stdout)["budgets"]
    if row["forecast_usd"] < 2:
        pytest.skip("the month ends within the hour")
    assert "on course to spend" in lab("cost", "--check", status=3).stderr
    lab("cost", "--check", "spent")


def test_a_teams_page_has_only_its_own_and_a_period_only_its_time(lab):
    page = lab("report", "-o", "-", "--team", "vision").stdout
    assert "vision/unread" in page and "other/unread" not in page
    assert "vision/unread" not in lab("report", "-o", "-", "--period", "2020").stdout


def test_serve_gives_spend_and_budgets_as_gauges(lab):
    apply_settings(lab, PRICE + TEAMS.format("budget = 500"))
    with served(lab) as url:
        lines = ask(url, "/metrics")[1].decode().splitlines()
    gauges = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert gauges['tender_team_budget_usd{team="vision"}'] == "500"
    assert r'tender_team_spent_usd{team="a \"b\""}' in gauges
    own = float(gauges['tender_team_spent_usd{team="vision"}'])
    assert 0 < own < float(gauges["tender_spent_usd"]) <= float(gauges["tender_forecast_usd"])


def test_a_run_ends_with_five_lines_and_its_bill_adds_no_forecast_to_what_was_spent(lab):
    said = lab(*run(name="again", out="again"), "true").stderr
    labels = re.findall(r"^  (\w[\w ]*):", said.partition("Bill for")[2], re.MULTILINE)
    assert labels == ["Spent", "Idle GPUs", "From now", "Savings", "To do"]
    assert "Total" not in lab("cost", "vision/sft").stdout
