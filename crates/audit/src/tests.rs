//! Listings to findings, with no command line.

use std::io::Write;

use jiff::SignedDuration;
use tender_cost::Money;
use tender_policy::Settings;
use tender_storage::Location;

use super::*;

const GB: u64 = 1_000_000_000;
/// 2026-12-31, in seconds since 1970.
const NOW: i64 = 1_798_675_200;

fn survey_with(listing: &str, hints: Hints, price: Option<&str>) -> Result<Survey> {
    let (mut file, book) = (tempfile::NamedTempFile::new()?, Book::of(&Settings::default())?);
    file.write_all(listing.as_bytes())?;
    let price = price.map(|text| book.typed(text).unwrap());
    let place = GivenSource { location: Some(Location::Folder(file.path().into())), price };
    let (layouts, left_out, class_prices) = Default::default();
    let now = Timestamp::from_second(NOW)?;
    let options = Options {
        layouts,
        book,
        hints,
        left_out,
        class_prices,
        read_bytes: 0,
        may_warm: false,
        now,
    };
    Survey::of(vec![place], &options, &|_| {})
}

fn survey(listing: &str) -> Survey {
    survey_with(listing, Hints::default(), None).unwrap()
}

fn refusal(listing: &str) -> String {
    format!("{:#}", survey_with(listing, Hints::default(), None).err().unwrap())
}

fn files(survey: &Survey) -> Vec<(String, u64)> {
    let file =
        |id| (String::from_utf8(survey.tree.full_path(id)).unwrap(), survey.tree.file(id).size);
    (0..survey.tree.files.len() as FileId).map(file).collect()
}

/// A listing as `find -printf` prints it, from paths, sizes and ages in days.
fn listing(files: &[(&str, u64, i64)]) -> String {
    files
        .iter()
        .map(|(path, size, days)| format!("{size}\t{}\t{path}\n", NOW - days * 86_400))
        .collect()
}

fn rules() -> Rules {
    let days = |count: i64| SignedDuration::from_hours(24 * count);
    Rules {
        keep: "last=1".parse().unwrap(),
        keep_optimizer: "last=1".parse().unwrap(),
        ignore_best: false,
        keep_artifacts: days(30),
        cold_after: days(90),
        cold_price: None,
        pay_back_within: days(365),
        soft_delete: None,
        confirm: false,
    }
}

fn found(survey: &Survey, waste: Waste) -> Vec<(String, u64)> {
    let findings = survey.findings(&rules()).unwrap().found;
    let entries = findings.into_iter().filter(|own| own.waste == waste).flat_map(|own| own.entries);
    entries.map(|entry| (String::from_utf8(entry.path).unwrap(), entry.sum.bytes)).collect()
}

#[test]
fn each_format_gives_the_same_file() {
    let (etag, id) = ("5d41402abc4b2a76b9719d911017c592", "4_z27c88f1d182b150646ff0b16_f1004");
    for (text, root) in [
        ("2026-11-23 14:07:09       2048 a/b c.pt\n\nTotal Objects: 1\n   Total Size: 2048", ""),
        ("2026-11-23 14:07:09    2.0 KiB a/b c.pt", ""),
        ("2026/11/23 14:07:09 STANDARD_IA           2048  a/b c.pt", ""),
        ("2026-11-23 14:07         2048  s3://lab/a/b c.pt", "s3://lab/"),
        (
            "gs://lab/a/:\n     2 KiB  2026-11-23T14:07:09Z  gs://lab/a/b c.pt\nTOTAL: 1 objects",
            "gs://lab/",
        ),
        (
            "Name      Blob Type  Blob Tier  Length  Content Type  Last Modified\n--------  ---------\na/b c.pt  BlockBlob  Hot        2048    text/plain    2026-11-23T14:07:09+00:00",
            "",
        ),
        (
            "a/b c.pt; LastModifiedTime: 2026-11-23 14:07:09 +0000 GMT; BlobAccessTier: Hot; Content Length: 2.00 KiB\nFile count: 1",
            "",
        ),
        (
            &format!(
                "  KEY | TYPE | LAST MODIFIED | ETAG | SIZE\n-----+---\n  a/b c.pt | STANDARD | 2026-11-23T14:07:09+08:00 | \"{etag}\" | 2.00 KB  |  "
            ),
            "",
        ),
        (
            &format!(
                "2026-11-23 14:07:09 +0800 CST     2048  Standard   {etag}    oss://lab/a/b c.pt\nObject Number is: 1"
            ),
            "oss://lab/",
        ),
        (&format!("{id}  upload  2026-11-23  14:07:09       2048  a/b c.pt"), ""),
        ("[2026-11-23 14:07:09 CST] 2.0KiB STANDARD a/b c.pt", ""),
        ("     2048 2026-11-23 14:07:09.265484094 a/b c.pt", ""),
        ("a/;-1;2026-11-23 14:07:09\na/b c.pt;2048;2026-11-23 14:07:09", ""),
        ("  7   4 -rw-r--r--   1 ada  lab   2048 Nov 23 14:07 a/b\\ c.pt", ""),
        (
            ".:\ntotal 4\ndrwxr-xr-x 2 ada lab 4096 Nov 23  2025 a\n\n./a:\ntotal 4\n-rw-r--r-- 1 ada lab 2.0K Nov 23  2025 b c.pt",
            "",
        ),
        (
            "drwxr-xr-x   - ada lab     0 2026-11-23 14:07 /a\n-rw-r--r--   3 ada lab  2048 2026-11-23 14:07 /a/b c.pt",
            "/",
        ),
        (
            "\n    Directory: C:\\a\n\nMode      LastWriteTime  Length Name\n----      -------------  ------ ----\n-a----    11/23/2026   2:07 PM    2048 b c.pt   ",
            "C:/",
        ),
        (
            "#TYPE Selected.System.IO.FileInfo\n\"FullName\",\"Length\",\"LastWriteTime\"\n\"C:\\a\",,\"23.11.2026 14:07:09\"\n\"C:\\a\\b c.pt\",\"2048\",\"23.11.2026 14:07:09\"",
            "C:/",
        ),
        ("Key,Size,LastModified\na/b c.pt,\"2,048\",11/23/2026 14:07", ""),
        ("Path;Size (KiB);Modified\na/b c.pt;2,0;2026-11-23", ""),
        ("Path,Size (GB),Modified\na/b c.pt,2.048e-06,2026-11-23T14:07:09Z", ""),
        ("path,type,size,mtime\na/b c.pt,file,2048,1795442829\na,directory,2048,1795442829", ""),
    ] {
        let own = survey_with(text, Hints::default(), None)
            .unwrap_or_else(|error| panic!("{text}: {error:#}"));
        assert_eq!(files(&own), [(format!("{root}a/b c.pt"), 2048)], "{text}");
        let written = Timestamp::from_second(own.tree.file(0).modified.into()).unwrap();
        assert_eq!(written.strftime("%m-%d").to_string(), "11-23", "{text}");
    }
}

#[test]
fn du_is_taken_for_bytes_only_where_that_shows() {
    let total = |survey: Survey| survey.totals(&[]).all.bytes;
    assert_eq!(total(survey("900\tt/a/x.json\n4996\tt/a\n9092\tt\n")), 900);
    assert_eq!(total(survey("1.0G\tt/data\n2.0G\tt/runs\n5.0G\tt\n")), 5 << 30);
    for text in [
        "781250008\tt/data\n625000167\tt/runs\n",
        "8\tt/a/x.json\n12\tt/a\n16\tt\n",
        "8\tx.pt\n12\ty.pt\n",
        "1048576 ./a\n2097152 ./b\n3145732 .\n",
        "368 ./a.json\n372 .\n",
        "size,path\n1048576,t/a\n2097152,t/b\n3145732,t\n",
    ] {
        assert!(refusal(text).contains("--size-unit KiB"), "{text}");
    }
    assert_eq!(total(survey("4096 t\n100 t/x.json\n")), 100);
    assert_eq!(total(survey("4.1k\tt/a\n3.0G\tt/b\n")), 3 * GB + 4100);
    let late =
        format!("{}4.1k\tz\n", String::from_iter((0..9000).map(|n| format!("1.0G\tf{n}\n"))));
    assert!(refusal(&late).contains("--size-unit kB"));
    let in_kb = Hints { size_unit: Some(1000), ..Hints::default() };
    assert_eq!(total(survey_with(&late, in_kb, None).unwrap()), 9000 * GB + 4100);
    // The listing as `sort -h` and `sort -rh` leave it.
    let sorted =
        ["1.0G\t./a/x", "2.0G\t./b", "3.0G\t./a/y", "4.0G\t./a/", "6.0G\t.", "6.0G\ttotal"];
    let reversed = Vec::from_iter(sorted.into_iter().rev());
    assert_eq!(
        [sorted.join("\n"), reversed.join("\n")].map(|text| total(survey(&text))),
        [6 << 30; 2]
    );
    let in_kib = Hints { size_unit: Some(1024), ..Hints::default() };
    assert_eq!(
        total(survey_with("100\tt/data\n200\tt/runs\n1300\tt\n", in_kib, None).unwrap()),
        1300 << 10
    );
}

#[test]
fn du_in_any_block_size_asks_for_its_unit_however_it_is_separated() {
    let exact = [(16, "t/a/x.bin"), (16, "t/a"), (33, "t/b/y.bin"), (33, "t/b"), (49, "t")];
    let rounded =
        [(1, "t/a/c.json"), (1, "t/a/d.json"), (1, "t/a"), (90_001, "t/y.bin"), (90_001, "t")];
    let separate = [(8, "t/a/x.bin"), (12, "t/a"), (900, "t/b/y.bin"), (904, "t/b"), (4, "t")];
    for rows in [exact, rounded, separate] {
        for (heading, gap) in [("", "\t"), ("", " "), ("size,path\n", ",")] {
            let lines = rows.map(|(size, path)| format!("{size}{gap}{path}\n"));
            let text = heading.to_owned() + &lines.concat();
            assert!(refusal(&text).contains("MiB for du -m"), "{text}");
        }
    }
    assert!(refusal("15632\tt/a\n32232\tt/b\n4\tt\n").contains("--size-unit"));
    let in_mib = Hints { size_unit: Some(1 << 20), ..Hints::default() };
    let told = survey_with("16 t/a/x.bin\n16 t/a\n33 t/y.bin\n49 t\n", in_mib, None).unwrap();
    assert_eq!(told.totals(&[]).all.bytes, 49 << 20);
    // A folder's own size, as `find` prints it on ext4, XFS, tmpfs and ZFS.
    for own in [4096, 19, 60, 3] {
        for gap in ["\t", " "] {
            let text = format!("{own}{gap}t\n{own}{gap}t/a\n16000000{gap}t/a/x.bin\n");
            assert_eq!(survey(&text).totals(&[]).all.bytes, 16_000_000, "{text}");
        }
    }
}

#[test]
fn what_du_cannot_show_is_said_beside_the_total() {
    let says = |text: &str, words: &str| survey(text).notes.iter().any(|note| note.contains(words));
    assert!(says("16M\tt/x.bin\n33M\tt/y.bin\n49M\tt\n", "--size-unit kB"));
    assert!(!says("4.1k\tt/x.bin\n33M\tt/y.bin\n33M\tt\n", "--size-unit kB"));
    assert!(says("16M\tt/a\n32M\tt\n", "only the outer one"));
    assert!(!says("16M\tt/a\n32M\tt/b\n", "only the outer one"));
}

#[test]
fn totals_are_not_counted_and_a_folders_unlisted_contents_are() {
    for text in [
        "name,size (GB)\nTotal,300\na.bin,100\nb.bin,200",
        "name,Used (GB)\nv/a.bin,100\nv Total,100\nn/b.bin,200\nn Total,200\nGrand Total,300\nAverage,150",
        "100GB\ta\n200GB\tb\n300GB\tinsgesamt",
        "path,size (GB)\n/data,300\n/data/a,100\n/data/b/c/d,50",
        "path,type,size (GB)\n/data,dir,300\n/data/a,dir,100\n/data/x.bin,file,50",
        "Folder,Size (GB)\n/data/a/,100\n/data/b/,200",
        "name,size,unit\na.bin,100,GB\nb.bin,0.2,TB",
        "host,path,size (GB)\nn1,/d/a.bin,100\nn2,/d/a.bin,100\nn3,/d/a.bin,100",
        "Sizes in GB\nname,size\na.bin,100\nb.bin,200",
        "Directory,Name,Length\nD:\\1,m.bin,100000000000\nD:\\2,m.bin,200000000000",
        "100000000000   gs://b/d/a.bin\n200000000000   gs://b/d/b.bin\n300000000000   gs://b/d/",
        "100000000000  300000000000  /data/a\n200000000000  600000000000  /data/b",
    ] {
        assert_eq!(survey(text).totals(&[]).all.bytes, 300 * GB, "{text}");
    }
    assert!(refusal("Name;Size (GB)\na.bin;1.500").contains("thousands or a fraction"));
    assert!(refusal("disk,path,size\na,/d/x,100\nb,/d/x,200").contains("\"/d/x\" is listed twice"));
    assert!(refusal("1G\tt/a\n1G\tt/b\n1G\tt").contains("du -ab"));
}

#[test]
fn a_listing_from_the_current_folder_is_recursive_with_or_without_its_top() {
    let row = |mode, path| format!("  7   4 {mode}   1 ada  lab   2048 Nov 23 14:07 {path}\n");
    let (top, folder, file) =
        (row("drwxr-xr-x", "."), row("drwxr-xr-x", "./a"), |path| row("-rw-r--r--", path));
    assert_eq!(files(&survey(&(top + &file("./x")))), [("x".into(), 2048)]);
    assert_eq!(files(&survey(&(folder.clone() + &file("./a/x")))), [("a/x".into(), 2048)]);
    assert!(refusal(&(folder + &file("./x"))).contains("--recursive"));
}

#[test]
fn a_later_date_settles_whether_the_day_comes_first() {
    let dated = |last: &str| format!("Key,Size,Modified\na,1,03/04/2025\nb,1,{last}\n");
    let first = |last| {
        Timestamp::from_second(survey(&dated(last)).tree.file(0).modified.into())
            .unwrap()
            .strftime("%F")
            .to_string()
    };
    assert_eq!([first("13/04/2025"), first("04/13/2025")], ["2025-04-03", "2025-03-04"]);
    assert!(refusal(&dated("05/06/2025")).contains("--date-order"));
}

#[test]
fn cold_files_are_named_and_no_folder_that_is_in_use() {
    let own = survey(&listing(&[
        ("/s/dave/crash/core.0", 200 * GB, 130),
        ("/s/dave/crash/core.1", 200 * GB, 130),
        ("/s/alice/backup.tar", 300 * GB, 500),
        ("/s/alice/notes/todo.md", 1000, 0),
        ("/s/data/wiki/old.parquet", 100 * GB, 400),
        ("/s/data/wiki/new.parquet", 100 * GB, 1),
        ("/s/bob/x.txt", 1, 1),
    ]));
    let expected =
        [("/s/dave/crash", 400), ("/s/alice/backup.tar", 300), ("/s/data/wiki/old.parquet", 100)];
    assert_eq!(found(&own, Waste::Cold), expected.map(|(path, size)| (path.to_owned(), size * GB)));
}

fn trainer(steps: &[u64]) -> Vec<(String, u64, i64)> {
    let names = [
        ("model.safetensors", 16 * GB),
        ("config.json", 800),
        ("optimizer.pt", 64 * GB),
        ("scheduler.pt", 1064),
        ("trainer_state.json", 900),
    ];
    let save = |step: &u64| {
        names.map(|(name, size)| {
            (format!("/s/sft/checkpoint-{step}/{name}"), size, 20 - *step as i64 / 100)
        })
    };
    steps.iter().flat_map(save).collect()
}

fn survey_of(files: &[(String, u64, i64)]) -> Survey {
    survey(&listing(&Vec::from_iter(
        files.iter().map(|(path, size, days)| (&**path, *size, *days)),
    )))
}

#[test]
fn a_save_that_stops_at_its_optimizer_state_is_torn_and_one_of_weights_alone_is_not() {
    let mut files = trainer(&[100, 200, 300]);
    files.truncate(13);
    files[12].1 = 20 * GB;
    assert_eq!(
        found(&survey_of(&files), Waste::Torn),
        [("/s/sft/checkpoint-300".into(), 36 * GB + 800)]
    );
    assert_eq!(found(&survey_of(&files[..12]), Waste::Torn), []);
}

#[test]
fn what_is_offered_for_deleting_is_what_is_exported() {
    let own = survey_of(&trainer(&[100, 200, 300, 400]));
    for ignore_best in [false, true] {
        let findings = own.findings(&Rules { ignore_best, ..rules() }).unwrap();
        let paths = findings.paths_to_delete(&own, &[Waste::OldCheckpoints, Waste::OldOptimizer]);
        let exported =
            paths.iter().map(|path| own.tree.file(own.tree.find_path(0, path).unwrap()).size);
        assert_eq!(exported.sum::<u64>(), findings.sum().bytes);
        assert_eq!((paths.is_empty(), findings.unsure.is_empty()), (!ignore_best, ignore_best));
    }
}

#[test]
fn evaluation_output_is_no_dataset_and_an_evaluation_split_is() {
    let own = survey(&listing(&[
        ("/s/proj/evals/run-1/gen.jsonl", 20 * GB, 40),
        ("/s/proj/evals/run-2/gen.jsonl", 5 * GB, 2),
        ("/s/proj/corpus/train/a.jsonl", 3 * GB, 40),
        ("/s/proj/corpus/eval/a.jsonl", GB, 40),
        ("/s/proj/eval_data/a.jsonl", GB, 40),
    ]));
    let kinds = own.totals(&[]).kinds;
    assert_eq!(
        [kinds[&FileKind::Artifact].bytes, kinds[&FileKind::Dataset].bytes],
        [25 * GB, 5 * GB]
    );
    assert_eq!(found(&own, Waste::Artifacts), [("/s/proj/evals".into(), 20 * GB)]);
}

#[test]
fn a_class_has_the_price_of_whoever_sells_it() {
    let of = |text: &str, price| {
        let own = survey_with(text, Hints::default(), price).unwrap();
        (
            own.tiers[0].price.clone().map(|price| price.title).unwrap_or_default(),
            own.has_assumed_price(),
        )
    };
    let cool = "key,size,storage_class\na,5,STANDARD_IA\n";
    assert_eq!(of(cool, Some("r2-standard")), ("Cloudflare R2 Infrequent Access".into(), false));
    assert_eq!(of(cool, Some("wasabi")).0, "");
    assert!(of("5  2026-11-23T14:07:09Z  gs://lab/a\n", None).0.starts_with("Google"));
    assert!(of("2026-11-23 14:07:09          5 a\n", None).1);
}

#[test]
fn nothing_is_saved_below_a_monthly_minimum() {
    let cents = |sizes: [u64; 2]| {
        let text =
            listing(&[("/s/.cache/pip/a", sizes[0] * GB, 1), ("/s/b.tar", sizes[1] * GB, 1)]);
        let own = survey_with(&text, Hints::default(), Some("10/TB, minimum 1TB")).unwrap();
        [own.totals(&[]).all.per_month, own.findings(&rules()).unwrap().sum().per_month]
            .map(Money::cents)
    };
    assert_eq!(
        [cents([500, 250]), cents([500, 750]), cents([500, 2000])],
        [[1000, 0], [1250, 250], [2500, 500]]
    );
}

#[test]
fn an_invoice_is_summed_by_month_and_meter_for_the_buckets_asked_for() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let rows = [
        "BillingPeriodStart,BilledCost,ResourceId,ServiceName,ChargeDescription,ChargeCategory,ConsumedQuantity,ConsumedUnit",
        "2026-11-01T00:00:00Z,23,arn:aws:s3:::lab,Amazon Simple Storage Service,$0.023 per GB - first 50 TB / month of storage used,Usage,1000,GB-Months",
        "2026-11-01T00:00Z,2E0,//storage.googleapis.com/projects/_/buckets/lab,Cloud Storage,Nearline Storage Iowa (Early Delete),Usage,,",
        "01/11/2026 00:00,1,/subscriptions/x/providers/Microsoft.Storage/storageAccounts/LAB,Storage Accounts,Hot LRS Write Operations,Usage,,",
        "2026-11-01 00:00:00,7,other,Amazon Simple Storage Service,requests,Usage,,",
        "2026-11-01 00:00:00,-3,NULL,Amazon Simple Storage Service,,Credit,,",
        "2026-11-01 00:00:00,900,i-123,Amazon Elastic Compute Cloud,p5.48xlarge,Usage,,",
    ];
    file.write_all(rows.join("\n").as_bytes()).unwrap();
    let mut invoice = Invoice::default();
    invoice.read(file.path(), &["lab".into()]).unwrap();
    let november = "2026-11".parse::<tender_cost::Period>().unwrap().start();
    let cents = Vec::from_iter(invoice.charges.iter().map(|(key, sum)| (*key, sum.usd.cents())));
    let expected = [(Meter::Storage, 2300), (Meter::Requests, 100), (Meter::EarlyDeletion, 200)];
    assert_eq!(cents, expected.map(|(meter, cents)| ((november, meter), cents)));
    assert_eq!(invoice.charges[&(november, Meter::Storage)].gib_months, 1000.0);
    assert_eq!(invoice.unattributed[&(november, Meter::Adjustments)].usd.cents(), -300);
    assert_eq!(Vec::from_iter(invoice.others.keys()), ["other"]);
}
