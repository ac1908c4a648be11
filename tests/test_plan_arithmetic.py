"""Plans whose figures were worked out separately."""

import pytest
from support.command import Tender
from support.plans import GB, GIB, TB, flags, held, line, plan, shown

RUN_30B = "model.parameters=30B; run.tokens=1.5T; run.gpus=64xH100; run.duration=3 weeks"
HOURLY = "checkpoint.size=420 GB; checkpoint.every=1 h; checkpoint.stall=0 s; run.duration=504 h"


@pytest.fixture
def tender(tmp_path):
    return Tender(tmp_path)


@pytest.mark.parametrize(
    ("each", "one_gb", "total_gib", "twenty_tb", "fit"),
    [(8, 560, "3,541.21", 11.2, 3), (12, 840, "4,845.06", 16.8, 2), (14, 980, "5,496.99", 19.6, 2)],
)
def test_capacity_of_a_lab(tender, each, one_gb, total_gib, twenty_tb, fit):
    lab = f"""
        model.parameters=70B; checkpoint.bytes_per_parameter={each}; checkpoint.keep=all
        adapter.size=80 MiB; adapter.count=40; dataset.size=800 GiB; tier.size=2 TB
    """
    five = plan(tender, lab, "checkpoint.count=5")
    assert held(five, "model") == 140 * GB
    assert held(five, "adapter") == 3_355_443_200
    assert held(five, "dataset") == 858_993_459_200
    assert held(five, "checkpoint") == 5 * one_gb * GB
    assert five["capacity"]["bytes"] / GIB == shown(total_gib)
    assert five["checkpoint"]["fit_on_tier"] == fit
    assert held(plan(tender, lab, "checkpoint.count=20"), "checkpoint") == round(twenty_tb * TB)


@pytest.mark.parametrize(
    ("settings", "each"),
    [
        ("", 14),
        ("checkpoint.optimizer=none", 2),
        ("checkpoint.precision=fp32", 12),
        ("checkpoint.precision=fp32; checkpoint.optimizer=sgd", 8),
        ("checkpoint.optimizer=adam8bit", 8),
    ],
)
def test_a_checkpoint_follows_precision_and_optimizer(tender, settings, each):
    assert plan(tender, "model.parameters=30B", settings)["checkpoint"]["bytes"] == 30 * GB * each


def test_quantised_copies_and_an_index(tender):
    planned = plan(
        tender,
        "model.small.parameters=7B; model.small.precision=fp16; model.small.quantised=int4",
        "model.large.parameters=70B; model.large.precision=fp16; model.large.quantised=int4",
        "index.vectors=10M; index.dimensions=1024",
    )
    sizes = sorted(item["bytes"] / GB for item in planned["capacity"]["items"])
    assert sizes == [3.85, 14, 38.5, 40.96, 140]


@pytest.mark.parametrize(
    ("model", "each", "total", "disk_tb"),
    [
        ("pair", 8, 1_353_255_020_800, "1.69"),
        ("pair", 14, 1_977_255_020_800, "2.47"),
        ("large", 8, 5_001_255_020_800, "6.25"),
        ("large", 14, 8_361_255_020_800, "10.45"),
    ],
)
def test_several_models_and_their_pull(tender, model, each, total, disk_tb):
    planned = plan(
        tender,
        "model.pair.parameters=13B; model.pair.precision=fp16; model.pair.copies=2",
        "model.large.parameters=70B; model.large.precision=int4; network.internet=200Mbps",
        "adapter.size=80 MiB; adapter.count=15; dataset.size=400 GiB; checkpoint.keep=all",
        f"run.model={model}; checkpoint.bytes_per_parameter={each}; checkpoint.count=8",
    )
    assert planned["capacity"]["bytes"] == total
    assert planned["capacity"]["tiers"][0]["needed_bytes"] / TB == shown(disk_tb)
    assert planned["bandwidth"]["pull_seconds"] == shown("3,620")
    assert planned["bandwidth"]["pull_with_datasets_seconds"] == shown("20,799.87")


@pytest.mark.parametrize(
    ("size", "rate", "needs", "takes"),
    [
        (140, 200, 7, 700),
        (560, 200, 28, 2800),
        (980, 200, 49, 4900),
        (140, 100, 7, 1400),
        (140, 40, 7, 3500),
    ],
)
def test_the_bandwidth_of_a_save(tender, size, rate, needs, takes):
    planned = plan(
        tender,
        f"checkpoint.size={size} GB; checkpoint.within=20 s; checkpoint.every=2 h",
        f"tier.write={rate} MB/s",
    )
    bandwidth = planned["bandwidth"]
    assert bandwidth["checkpoint_bytes_per_second"] == needs * GB
    assert planned["checkpoint"]["stall_seconds"] == pytest.approx(takes)
    assert bandwidth["links"][bandwidth["bottleneck"]]["limited_by"] == "tier.home.write"


@pytest.mark.parametrize(
    ("stall", "every", "percent"),
    [(20, 1800, "1.10"), (700, 1800, "28.00"), (20, 10, "66.67"), (700, 10, "98.59")],
)
def test_the_share_lost_to_saves(tender, stall, every, percent):
    inputs = f"checkpoint.size=140 GB; checkpoint.stall={stall} s; checkpoint.every={every} s"
    planned = plan(tender, inputs)
    assert 100 * planned["checkpoint"]["stall_share"] == shown(percent)
    assert ("checkpoint_slower_than_interval" in flags(planned)) == (stall > every)


@pytest.mark.parametrize(
    ("rate", "seconds"), [("100 Mbps", 11200), ("200Mbps", 5600), ("1 Gbps", 1120), ("1GB/s", 140)]
)
def test_a_pull_from_the_hub(tender, rate, seconds):
    planned = plan(tender, f"model.parameters=70B; network.internet={rate}")
    assert planned["bandwidth"]["pull_seconds"] == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("terms", "usd"),
    [
        ("", "11.73"),
        ("network.egress_free=100 GiB", "2.73"),
        ("network.egress_per_gib=$0.02", "2.61"),
    ],
)
def test_egress(tender, terms, usd):
    planned = plan(tender, "model.parameters=70B; network.egress=140 GB", terms)
    assert line(planned, "egress") == shown(usd)


@pytest.mark.parametrize(
    ("share", "hours", "days", "gpus", "tokens", "at_2", "at_399"),
    [
        ("100%", "75,834.18", "49.37", 151, "638.02", "151,668.35", "302,578.36"),
        ("50%", "151,668.35", "98.74", 301, "319.01", "303,336.70", "605,156.72"),
        ("40%", "189,585.44", "123.43", 377, "255.21", "379,170.88", "756,445.90"),
    ],
)
def test_a_run_beyond_its_accelerators(tender, share, hours, days, gpus, tokens, at_2, at_399):
    for price, usd in (("$2", at_2), ("$3.99", at_399)):
        planned = plan(tender, RUN_30B, f"run.utilisation={share}; run.gpu_price={price}")
        work = planned["compute"]["work"]
        assert work["usd"] == shown(usd)
    assert work["flops"] == pytest.approx(2.7e23)
    assert 100 * work["needed_utilisation"] == shown("235.1")
    assert (work["gpu_hours"], work["seconds"] / 86400) == (shown(hours), shown(days))
    assert (work["gpus_for_duration"], work["tokens_in_duration"] / 1e9) == (gpus, shown(tokens))
    assert flags(planned)["over_peak"]["impossible"]


@pytest.mark.parametrize(("price", "usd"), [("3.99", "128,701.44"), ("6.88", "221,921.28")])
def test_the_compute_bill(tender, price, usd):
    compute = plan(tender, RUN_30B, f"run.gpu_price={price}")["compute"]
    assert (compute["working_gpu_hours"], compute["working_usd"]) == (32256, shown(usd))


def test_a_dataset_from_its_tokens(tender):
    planned = plan(tender, RUN_30B, "dataset.copies=2 to 4")
    ends = (planned["range"][end] for end in ("low", "high"))
    assert [held(end, "dataset") for end in ends] == [6 * TB, 12 * TB]
    assert planned["bandwidth"]["loader_bytes_per_second"] / 1e6 == shown("1.65")
    assert held(plan(tender, RUN_30B), "dataset") == 3 * TB
    assert held(plan(tender, RUN_30B, "model.vocabulary=65537"), "dataset") == 6 * TB
    at_its_pace = plan(tender, RUN_30B.rpartition(";")[0])
    assert at_its_pace["bandwidth"]["loader_bytes_per_second"] / 1e6 == shown("0.28")


@pytest.mark.parametrize(
    ("rate", "month", "run"),
    [("$35 to $50", [1750, 2500], [1225, 1750]), ("8 to 12", [400, 600], [280, 420])],
)
def test_flash_and_shingled_disks(tender, rate, month, run):
    inputs = f"dataset.size=50 TB; run.duration=3 weeks; tier.usd_per_tb_month={rate}"
    ends = [plan(tender, inputs)["range"][end]["budget"] for end in ("low", "high")]
    assert [end["usd_per_month"] for end in ends] == pytest.approx(month)
    assert [end["storage_usd"] for end in ends] == pytest.approx(run)


def test_weights_alone_cannot_resume(tender):
    assert "not_resumable" in flags(plan(tender, RUN_30B, "checkpoint.optimizer=none"))
    assert "not_resumable" not in flags(plan(tender, RUN_30B))


def test_how_many_checkpoints_an_interval_gives(tender):
    ends = plan(tender, RUN_30B, "checkpoint.every=30 to 90 min")["range"]
    assert [ends[end]["checkpoint"]["count"] for end in ("low", "high")] == [336, 1008]
    for count, minutes in ((300, 100.8), (700, 43.2)):
        saves = plan(tender, RUN_30B, f"checkpoint.count={count}")["checkpoint"]
        assert saves["interval_seconds"] / 60 == pytest.approx(minutes)


@pytest.mark.parametrize(
    ("tokens", "count", "seconds"),
    [(2048, 1_464_843, "1.24"), (2048 * 64, 22_888, "79.27"), (4_194_304, 715, "2,537")],
)
def test_how_many_checkpoints_steps_give(tender, tokens, count, seconds):
    inputs = f"checkpoint.every=500 steps; run.tokens_per_step={tokens}"
    saves = plan(tender, RUN_30B, inputs)["checkpoint"]
    assert (saves["count"], saves["interval_seconds"]) == (count, shown(seconds))


@pytest.mark.parametrize(("written", "kept"), [(3, 3), (10, 7), (100, 10), (300, 12), (700, 13)])
def test_last_five_and_logarithmic(tender, written, kept):
    inputs = f"checkpoint.size=420 GB; checkpoint.count={written}; checkpoint.steps=500"
    planned = plan(tender, inputs, "checkpoint.keep=last=5,log")
    assert (planned["checkpoint"]["kept"], held(planned, "checkpoint")) == (kept, kept * 420 * GB)
    assert held(plan(tender, inputs, "checkpoint.keep=all"), "checkpoint") == written * 420 * GB
    if written == 700:
        marks = [1000, 2000, 5000, 10000, 20000, 50000, 100000, 200000]
        assert planned["checkpoint"]["kept_steps"] == [*marks, *range(348000, 350001, 500)]
        assert planned["capacity"]["peak_bytes"] == 14 * 420 * GB


@pytest.mark.parametrize(
    ("keep", "usd"), [("all", "3,697.05"), ("within=7d", "2,055.55"), ("last=5,log", "166.86")]
)
def test_what_a_keep_rule_costs_over_time(tender, keep, usd):
    planned = plan(tender, HOURLY, f"tier.usd_per_tb_month=50; checkpoint.keep={keep}")
    assert planned["budget"]["storage_usd"] == shown(usd)


@pytest.mark.parametrize(
    ("count", "extra", "hours", "usd"),
    [(300, 10, "0.8333", "106.67"), (700, 30, "5.8333", "746.67")],
)
def test_what_slow_saves_cost(tender, count, extra, hours, usd):
    inputs = f"run.gpu_price=2; checkpoint.count={count}; checkpoint.stall={extra} s"
    planned = plan(tender, RUN_30B, inputs)
    assert planned["time"]["checkpoint_seconds"] / 3600 == shown(hours)
    assert planned["budget"]["checkpoint_usd"] == shown(usd)


@pytest.mark.parametrize(("data", "artifacts"), [(15, [30, 60]), (50, [100, 200])])
def test_artifacts_as_a_multiple_of_the_data(tender, data, artifacts):
    ends = plan(tender, f"dataset.size={data} TB; artifact.times_data=2 to 4")["range"]
    assert [held(ends[end], "artifact") / TB for end in ("low", "high")] == artifacts


@pytest.mark.parametrize(("time", "usd"), [("30 d", [1000, 3000]), ("3 weeks", [700, 2100])])
def test_licences(tender, time, usd):
    tier = "tier.usd_per_tb_month=10; tier.licence_per_tb_month=$10 to $30"
    ends = plan(tender, f"dataset.size=100 TB; run.duration={time}", tier)["range"]
    assert [line(ends[end], "licences") for end in ("low", "high")] == pytest.approx(usd)


def test_redundancy_and_staff_have_lines_of_their_own(tender):
    tier = "tier.usd_per_tb_month=10; tier.redundancy=1.5; tier.staff_per_month=$1,000"
    planned = plan(tender, "dataset.size=100 TB; run.duration=3 weeks", tier)
    lines = [line(planned, name) for name in ("dataset_capacity", "redundancy", "staff")]
    assert lines == pytest.approx([700, 350, 700])
    assert planned["budget"]["storage_usd"] == pytest.approx(1750)
    assert planned["capacity"]["tiers"][0]["needed_bytes"] == 187.5 * TB


def drives(tender, inputs):
    planned = plan(tender, "dataset.size=80 TB; run.duration=3 weeks", inputs)
    return planned["capacity"]["tiers"][0]["drives"]


@pytest.mark.parametrize(
    ("drive", "rate", "failures", "in_a_year", "in_the_run"),
    [
        (1, 1, 1, "63.21", "5.59"),
        (1, 2, 2, "86.47", "10.87"),
        (20, 1, 0.05, "4.88", "0.29"),
        (20, 2, 0.1, "9.52", "0.57"),
    ],
)
def test_drive_failures(tender, drive, rate, failures, in_a_year, in_the_run):
    found = drives(tender, f"tier.drive={drive} TB; tier.drive_failures={rate}%")
    assert found["failures_per_year"] == pytest.approx(failures)
    assert 100 * found["chance_in_a_year"] == shown(in_a_year)
    assert 100 * found["chance_in_the_run"] == shown(in_the_run)


def test_rebuilds(tender):
    many = "tier.drive=20 TB; tier.drives=100; tier.drive_failures=2%"
    assert drives(tender, many)["rebuild_seconds"] / 3600 == shown("27.78")
    for hours, rate in ((12, "462.96"), (20, "277.78")):
        found = drives(tender, f"{many}; tier.rebuild={hours} h")
        assert found["rebuild_bytes_per_second"] / 1e6 == shown(rate)
    assert 100 * found["chance_of_another_in_a_rebuild"] == shown("0.451")


@pytest.mark.parametrize(
    ("speed", "rate", "for_speed", "bought", "usd"),
    [
        (1000, "1 TB/s", 1_024_000, 1_024_000, 614_400),
        (1000, "7 GB/s", 7168, 9000, 5400),
        (125, "7 GB/s", 57_344, 72_000, 10_440),
    ],
)
def test_lustre_is_bought_for_its_speed(tender, speed, rate, for_speed, bought, usd):
    inputs = f"dataset.size=1 TB; tier.price=google-lustre-{speed}; tier.throughput={rate}"
    planned = plan(tender, inputs)
    tier = planned["capacity"]["tiers"][0]
    assert (tier["bytes_for_throughput"], tier["provisioned_bytes"]) == (
        for_speed * GIB,
        bought * GIB,
    )
    assert planned["budget"]["usd_per_month"] == pytest.approx(usd)


def test_soft_delete_bills_what_was_pruned(tender):
    inputs = (HOURLY, "checkpoint.keep=last=5; tier.price=gcs-standard")
    planned = plan(tender, *inputs)
    assert (held(planned, "checkpoint"), held(planned, "deleted")) == (2100 * GB, 70_560 * GB)
    assert planned["budget"]["usd_per_month"] == shown("1,353.40")
    without = plan(tender, *inputs, "tier.soft_delete=0 s")
    assert without["budget"]["usd_per_month"] == shown("39.12")


LLAMA = f"run.gpus=16384; failures.every={54 * 86400 / 419:.6f} s"
INTERVALS = [
    (LLAMA, 10, "471.9 465.3 4.238 10.138 15.235"),
    (LLAMA, 60, "1,155.9 1,116.3 10.381 17.295 18.691"),
    (LLAMA, 300, "2,584.8 2,388.6 23.213 34.360 35.501"),
    ("run.gpus=64", 20, "8,152.4 8,139.1 0.491 0.529 1.203"),
    ("run.gpus=64", 60, "14,120.4 14,080.4 0.850 0.891 3.429"),
    ("run.gpus=64", 700, "48,230.2 47,764.7 2.903 2.997 39.044"),
    ("run.gpus=64; failures.per_1000_node_days=2.34", 60, "23,533.9 23,494.0 0.510 0.525 3.368"),
    ("run.gpus=1024", 60, "3,530.1 3,490.2 3.399 4.077 4.868"),
    ("run.gpus=16384", 60, "882.5 843.0 13.597 26.058 31.251"),
    ("run.gpus=1024; failures.every=7.9 h", 60, "1,847.4 1,807.6 6.496 9.064 9.064"),
]


def interval(tender, job, stall):
    saves = f"checkpoint.size=1 GB; checkpoint.every=30 min; checkpoint.stall={stall} s"
    return plan(tender, job, saves, "run.duration=504 h")["checkpoint"]["interval"]


@pytest.mark.parametrize(("job", "stall", "expected"), INTERVALS)
def test_the_interval_by_young_and_daly(tender, job, stall, expected):
    found = interval(tender, job, stall)
    shares = (100 * found[key] for key in ("first_order_waste", "overhead_at_daly", "overhead"))
    figures = [found["young_seconds"], found["daly_seconds"], *shares]
    assert figures == [shown(figure) for figure in expected.split()]


def test_a_save_longer_than_the_time_between_failures(tender):
    assert interval(tender, "failures.every=600 s", 1500)["daly_seconds"] == 600
    assert interval(tender, "run.gpus=64", 60)["expected_failures"] == shown("1.092")
