"""Settings as people write them, and their mistakes."""

import pytest
from support.pools import actions, put_checkpoint
from support.trees import snapshot, write

TIERS = '[tier.ice]\nurl = "s3://b?endpoint=http://127.0.0.1:9"\nclass = "archive"\n'
RULE = '[[rule]]\nkind = "checkpoint"\n'
MISTAKES = [
    ('[trash]\nkep = "1d"', 2, "unknown key `kep`", "did you mean `keep`?"),
    ("[trash]\n\nkeep = 7", 3, "not a duration", '"7d"'),
    ('# ours\n[tidy]\n\ncompact_above = "150%"', 4, "not a share", "percentage"),
    ('[trash]\nkeep = "1d"\n[rubbish]', 3, "rubbish", "expected"),
    ('[trash\nkeep = "1d"', 1, "unclosed", "]"),
    ('[[rules]]\nkeep = "log"', 1, "unknown key `rules`", "did you mean `rule`?"),
    ('[rule]\nkeep = "log"', 1, "rule", "[[rule]]"),
    (RULE + 'keep = "last=5"\nkeep_optimiser = "last=1"', 4, "unknown key", "`keep_optimizer`?"),
    (RULE + 'keep = "last=3, last=5"', 3, "contradicts", "keep one"),
    (RULE + 'keep = ["all", "log"]', 3, "contradicts", "keep one"),
    (RULE + "keep = 5", 3, "not a rule", "last=5"),
    (RULE + 'keep = "within=3 moons"', 3, "not a duration", '"7d"'),
    (RULE + "keep = []", 3, "empty", "last=N"),
    ("\n" + RULE, 2, "asks for nothing", "keep"),
    ('[[rule]]\nkeep = "last=5"', 1, "datasets and models too", 'kind = "checkpoint"'),
    ('[[rule]]\nkind = "checkpoints"', 2, "not a kind", "did you mean `checkpoint`?"),
    ('[[rule]]\nkind = "model"\nkeep_optimizer = "log"', 1, "only checkpoints", "remove"),
    ('[[rule]]\nname = "a[b"\nkeep = "log"', 2, "a[b", "missing ']'"),
    (RULE + 'expire = { paths = "eval", after = "1d" }', 1, "run's output", "rule of its own"),
    (RULE + 'expire = { paths = "eval" }', 3, "missing key", "`after`"),
    (RULE + 'move = { to = "ise", after = "1d" }\n' + TIERS, 3, "no tier", "did you mean `ice`?"),
    (RULE + 'move = { to = "ice" }\n' + TIERS, 3, "no condition", 'after = "30d"'),
    (RULE + 'move = { to = "ice", unread_for = "9d" }\n' + TIERS, 3, "cannot archive", "online"),
    (RULE + 'move = { to = "home", after = "1d" }', 3, "start at home", "another tier"),
    (RULE + 'move = "ice"\n' + TIERS, 3, '"ice"', 'to = "cool"'),
    ('[tier.hdd]\nurl = "/mnt/hdd"', 1, "no price", "usd_per_tb_month"),
    ('[tier.hdd]\nurl = "hdd"\nusd_per_tb_month = 8', 2, "shared", "whole path"),
    ('[tier.hdd]\nurl = "/mnt/hdd"\nusd_per_tb_month = "8,50"', 3, "not a price", "2.50"),
    ('[tier.hdd]\nurl = "/mnt/hdd"\nclass = "cool"', 3, "no storage class", "remove"),
    ('[tier."../up"]\nurl = "/mnt/hdd"', 1, "tier's name", "letters"),
    ('[tier.c]\nurl = "s3://b"\nclass = "nearline"', 3, "not a class", "STANDARD_IA"),
    ('[tier.home]\nprice = "s3-standart"', 2, "no price", "did you mean `s3-standard`?"),
    ('[tier.home]\nurl = "/mnt"', 1, "pool itself", "only a price"),
    ("[price.s3-glacer]\nstorage = 0.003", 1, "new price", "did you mean `s3-glacier`?"),
    ('[price.b2]\nstorage = 0.006\nunit = "GB"', 1, "unit differs", "new name"),
    ('[budget]\n"team/" = "1.5 T"', 2, "not a size", '"500GB"'),
]


def test_a_mistake_is_named_with_its_line_and_a_suggestion_and_changes_nothing(tender, pool):
    before, wrong = snapshot(pool), []
    for text, line, cause, suggestion in MISTAKES:
        write(tender.folder, {"team.toml": text})
        [message] = tender("settings", "apply", "team.toml", status=1).stderr.splitlines()
        if not all(part in message for part in (f"team.toml: line {line} ", cause, suggestion)):
            wrong.append(message)
    assert wrong == []
    assert snapshot(pool) == before


def test_settings_mean_the_same_however_they_are_saved_and_typed(tender):
    for step in (1, 2, 3):
        put_checkpoint(tender, "sft", step)
    clean = '[[rule]]\nname = "sft"\nkeep = "last=2,every=10000"\n[trash]\nkeep = "7d"\n'
    typed = "[[rule]]\nname=['sft/']\nkeep=['Last = 2', 'every=10k']\n[trash]\nkeep='7 days'\n"
    results = []
    for data in [
        (clean + '[budget]\n"a/" = "1.5TB"').encode(),
        (typed + "[budget]\n'a/*' = '1500 gb'").replace("\n", "\r\n").encode("utf-8-sig"),
        (typed + "[budget]\n'a/' = '1.5 TB'").encode("utf-16"),
    ]:
        write(tender.folder, {"team.toml": data})
        results.append(tender.json("settings", "apply", "team.toml") | {"text": ""})
    assert results == [results[0]] * 3
    assert actions(results[0]) == [("prune", "sft@1")]


def test_a_dry_run_says_what_would_go_and_applies_nothing(tender, pool):
    for step in (1, 2):
        put_checkpoint(tender, "sft", step)
    before = snapshot(pool)
    said = tender("settings", "apply", "-", "--dry-run", input=RULE + 'keep = "last=1"').stdout
    assert "prune sft@1 keep last=1" in " ".join(said.split())
    assert snapshot(pool) == before
    said = tender("settings", "apply", "-", input='\n[[rule]]\nname = "stf"\nkeep = "log"').stdout
    assert "line 2 ([[rule]]): this rule matches nothing" in said


def test_an_unverified_price_is_marked_wherever_it_is_used(tender):
    settings = '[tier.home]\nprice = "fsx-lustre-500"\n' + RULE + 'keep = "last=1"'
    tender("settings", "apply", "-", input=settings)
    said = tender("run", "--name", "r", "--out", "out", "--", "touch", "out/log.txt").stderr
    for step in (1, 2):
        put_checkpoint(tender, "sft", step)
    for text in [said, tender("cost").stdout, tender("tidy").stdout]:
        assert "unverified: every figure" in text
    listed = {row["name"]: row for row in tender.json("settings", "prices")["storage"]}
    for row in [tender.json("cost", "r")["prices"][0], tender.json("tidy")["plan"]["prices"][0]]:
        assert row["unverified"] == listed["fsx-lustre-500"]["unverified"] == "every figure"
        assert row["basis"] == "estimated"
    assert listed["s3-standard"]["usd_per_tb_month"] == pytest.approx(21.42, abs=0.005)
