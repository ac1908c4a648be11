"""Removing versions, the settings that say for how long they linger, and freeing their space."""

import os
import re
import time
from datetime import datetime

import pytest
from support.pools import DAY, age, apply_settings, assert_reads_back, put, refs, stored_bytes
from support.trees import noise, snapshot, write


def test_a_removed_version_waits_in_the_trash_and_comes_back_whole(tender):
    put(tender, "data", {"a": "first"})
    source = put(tender, "data", {"a": noise(100_000)})
    tender("rm", "data@2")
    assert (refs(tender, "data"), refs(tender, "--trash")) == (["data@1"], ["data@2"])
    assert tender("cat", "data").stdout == "first"
    assert "undelete" in tender("get", "data@2", "got", status=1).stderr
    assert tender("tidy", "--apply").stdout == "nothing to tidy\n"
    tender("undelete", "data@2")
    assert (refs(tender, "data"), refs(tender, "--trash")) == (["data@1", "data@2"], [])
    assert_reads_back(tender, "data", source)


def test_rm_now_skips_the_trash_and_the_number_is_never_used_again(tender):
    put(tender, "data", {"a": "first"})
    tender("rm", "data@1", "--now")
    assert refs(tender, "--trash") == []
    tender("undelete", "data@1", status=1)
    tender("tidy", "--apply")
    put(tender, "data", {"a": "second"})
    assert refs(tender, "data") == ["data@2"]


def test_a_bare_name_needs_all(tender):
    for name in ["data", "data", "data/other"]:
        put(tender, name, {"a": "text"})
    assert "--all" in tender("rm", "data", status=2).stderr
    assert refs(tender, "--trash") == []
    assert tender("rm", "data", "data/", "--all", "--dry-run").stderr == ""
    assert "`tender rm data/ --all` removes those" in tender("rm", "data", "--all").stderr
    assert (refs(tender, "--trash"), refs(tender)) == (["data@1", "data@2"], ["data/other@1"])


def test_all_below_a_slash_are_removed_and_a_dry_run_only_lists_them(tender):
    for name in ["sweep", "sweep/a", "sweep/a", "sweep/b/c", "sweeper"]:
        put(tender, name, {"a": "text"})
    below = ["sweep/a@1", "sweep/a@2", "sweep/b/c@1"]
    assert "--all" in tender("rm", "sweep/", status=2).stderr
    assert "no name starts with swep/" in tender("rm", "swep/", "--all", status=1).stderr
    assert tender.json("rm", "sweep/", "--all", "--now", "--dry-run")["removed"] == below
    assert refs(tender, "sweep/a") == below[:2]
    tender("rm", "sweep/", "--all")
    assert (refs(tender, "--trash"), refs(tender)) == (below, ["sweep@1", "sweeper@1"])


def test_thaw_takes_the_names_below_a_slash_as_rm_does(tender):
    for name in ["sweep", "sweep/a", "sweeper"]:
        put(tender, name, {"a": "text"})
    assert "--all" in tender("thaw", "sweep/", status=2).stderr
    assert "swep/" in tender("thaw", "swep/", "--all", status=1).stderr
    assert tender.json("thaw", "sweep/", "--all")["refs"] == ["sweep/a@1"]
    assert tender.json("thaw", "sweep", "--all")["refs"] == ["sweep@1", "sweep/a@1"]


def test_one_wrong_ref_removes_nothing(tender):
    put(tender, "data", {"a": "text"})
    tender("rm", "data@1", "data@7", "--now", status=1)
    assert refs(tender, "data") == ["data@1"]


@pytest.mark.parametrize("settings, days", [("[tidy]", 7), ('[trash]\nkeep = "30d"', 30)])
def test_the_trash_keeps_a_version_as_long_as_the_settings_say(settings, days, tender, pool):
    apply_settings(tender, settings)
    put(tender, "data", {"a": noise(100_000)})
    age(pool, 365 * DAY)
    tender("rm", "data@1")
    age(pool, (days - 0.5) * DAY)
    tender("tidy", "--apply")
    assert refs(tender, "--trash") == ["data@1"]
    age(pool, DAY)
    assert tender.json("tidy", "--apply")["plan"]["expire"] == ["data@1"]
    assert (refs(tender, "--trash"), stored_bytes(pool)) == ([], 0)
    tender("undelete", "data@1", status=1)


def test_the_trash_says_until_when_it_keeps_the_removed_and_the_pruned(tender, pool):
    for _ in range(3):
        put(tender, "data", {"a": "text"})
    tender("rm", "data@2")
    age(pool, 2 * DAY)
    apply_settings(tender, '[[rule]]\nname = "data"\nkeep = "last=1"')
    tender("tidy", "--apply")
    ends = [datetime.fromisoformat(row["kept_until"]) for row in tender.json("ls", "--trash")]
    assert [round((end.timestamp() - time.time()) / DAY, 1) for end in ends] == [1, 5]
    assert [row["kept_until"] for row in tender.json("ls", "data")] == [None]
    heading, pruned, _ = tender("ls", "--trash", variables={"TZ": "UTC"}).stdout.splitlines()
    assert heading.endswith("KEPT UNTIL") and pruned.endswith(f"{ends[0]:%Y-%m-%d %H:%M}")


def test_what_settings_show_prints_can_be_edited_and_applied(tender, tmp_path):
    assert tender.json("settings", "show")["trash"]["keep_seconds"] == 7 * DAY
    text = tender("settings", "show").stdout.replace('"7d"', '"36h"')
    tender("settings", "apply", write(tmp_path, {"team.toml": text}) / "team.toml")
    assert tender("settings", "show").stdout == text
    assert tender.json("settings", "show")["trash"]["keep_seconds"] == 1.5 * DAY


def test_a_fast_clock_does_not_empty_the_trash(counted, proxy):
    """The proxy shows a store whose clock is a year behind this machine's."""

    def a_year_ago(exchange):
        status, headers, body = exchange.ask_server()
        body = re.sub(rb"(?<=<LastModified>)\d{4}", lambda year: b"%d" % (int(year[0]) - 1), body)
        exchange.reply(status, headers, body)

    proxy.inject(a_year_ago, lambda request: "list-type=2" in request.path)
    put(counted, "data", {"a": "x"})
    counted("rm", "data@1")
    assert counted.json("tidy", "--apply")["done"]["expired_versions"] == 0
    counted("undelete", "data@1")


def test_the_plan_changes_nothing_and_is_what_apply_does(tender, pool):
    shared = {"shared": noise(300_000)}
    put(tender, "sparse", {**shared, "dead": noise(400_000, 1)})
    kept = put(tender, "sparse", shared)
    put(tender, "gone", {"a": noise(200_000, 2)})
    tender("rm", "sparse@1", "--now")
    tender("rm", "gone@1")
    # What a writer leaves if it dies: an object that no entry names, and half of another.
    write(pool, {"objects/2/0-99.pack": noise(50_000), "tmp/0123.unfinished": "half"})
    age(pool, 8 * DAY)

    before, size = snapshot(pool), stored_bytes(pool)
    plan = tender.json("tidy")["plan"]
    assert "add --apply" in tender("tidy").stdout
    assert snapshot(pool) == before
    assert plan["expire"] == ["gone@1"]
    assert plan["release"]["bytes"] == pytest.approx(200_000 + 4096, rel=0.02), "with its parity"
    assert plan["compact"]["bytes"] == pytest.approx(400_000, rel=0.02)
    assert (plan["sweep"], plan["unfinished_uploads"]) == ({"objects": 1, "bytes": 50_000}, 1)

    result = tender.json("tidy", "--apply")
    assert result["plan"] == plan
    assert result["done"]["freed_bytes"] == size - stored_bytes(pool)
    # The plan leaves out a new pack's header, and the few bytes by which its table shrinks.
    assert -16 <= result["done"]["freed_bytes"] - plan["freed_bytes"] < 3000
    assert list(pool.glob("tmp/*")) == []
    assert tender("tidy").stdout == "nothing to tidy\n"
    assert_reads_back(tender, "sparse@2", kept)


def test_a_pack_is_compacted_once_more_of_it_is_dead_than_the_settings_allow(tender, pool):
    files = {f"shard-{n}": noise(50_000, n) for n in range(20)}
    put(tender, "data", files)
    kept = put(tender, "data", {name: files[name] for name in list(files)[::2]})
    tender("rm", "data@1", "--now")
    apply_settings(tender, '[tidy]\ncompact_above = "60%"')
    tender("tidy", "--apply")
    assert stored_bytes(pool) > 1_000_000
    apply_settings(tender, '[tidy]\ncompact_above = "40%"')
    tender("tidy", "--apply")
    assert stored_bytes(pool) == pytest.approx(500_000, rel=0.02)
    assert_reads_back(tender, "data@2", kept)
    tender("verify", "--deep")


def test_chunks_that_compacting_dropped_are_stored_again_when_they_return(tender):
    files = {"stays": noise(100_000), "returns": noise(100_000, 1)}
    source = put(tender, "data", files)
    put(tender, "data", {"stays": files["stays"]})
    tender("rm", "data@1", "--now")
    assert tender.json("tidy", "--apply")["done"]["compacted_shelves"] == 1
    assert tender.json("put", source, "data")["added_bytes"] == pytest.approx(100_000, rel=0.05)
    assert_reads_back(tender, "data@3", source)


def test_tidy_applies_its_plan_even_if_nobody_reads_it(tender, pool):
    put(tender, "data", {"a": "text"})
    tender("rm", "data@1", "--now")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer):
        assert tender.start("tidy", "--apply", stdout=writer).wait() == 0
    assert stored_bytes(pool) == 0


def test_tidy_leaves_files_that_are_not_tenders(tender, pool):
    put(tender, "data", {"a": "text"})
    strangers = ["README", "objects/notes.txt", "objects/2/notes.txt", "tmp/notes.txt"]
    write(pool, dict.fromkeys(strangers, "mine"))
    tender("rm", "data@1")
    tender("tidy", "--apply", "--empty-trash", "--abandoned-after", "0")
    assert list(pool.rglob("*.pack")) == []
    assert [(pool / name).read_text() for name in strangers] == ["mine"] * 4


def test_an_empty_settings_file_does_not_reset_the_settings(tender):
    tender("settings", "apply", "-", input='[trash]\nkeep = "30d"\n')
    assert "is empty" in tender("settings", "apply", "-", input="\n", status=1).stderr
    assert tender.json("settings", "show")["trash"]["keep_seconds"] == 30 * 86400
