//! The programs that list a file on each line.
//!
//! A pattern's groups are named as a table's columns are. Without a `path`, that is the rest of the
//! line. The format that fits most of a listing's first lines reads it, and the earlier wins a tie.
//! A pattern in which each byte shows the next step is several times faster, so the commonest formats have one.

use tender_storage::Provider::{self, Azure, Google, S3, Tencent};

pub(super) const FIND: &str = r"find DIR -type f -printf '%s\t%b\t%T@\t%A@\t%U\t%i:%n\t%p\0'";

/// The regular expressions that replace the upper-case words in a pattern.
pub(super) const WORDS: [(&str, &str); 5] = [
    ("SIZE", r"(?<size>[\d.,]+(?:[kKMGTP]i?B?|B)?)"),
    ("STAMP", r"(?<modified>\d{4}[-/]\d\d[-/]\d\d +\d\d:\d\d(?::[\d.]+)?(?: [-+]\d{4})?)"),
    ("CLASS", r"(?<tier>[A-Z_]*(?:STANDARD|REDUNDANCY|GLACIER|ARCHIVE|TIERING|ONEZONE)[A-Z_]*)"),
    ("ETAG", r"(?<etag>[0-9a-fA-F]{32}(?:-\d+)?)"),
    ("LONG", r"(?<mode>[-a-z][-rwxsStT]{9})[.+@]? +(?<links>\d+|-) (?<owner>.*?) +(?:\S+ +)?"),
];

#[derive(Clone, Copy)]
pub(super) struct LineFormat {
    pub(super) name: &'static str,
    pub(super) row: &'static str,
    pub(super) provider: Option<Provider>,
    /// The pattern of the line that names the folder of the rows below it.
    pub(super) heading: Option<&'static str>,
}

const fn files(name: &'static str, row: &'static str) -> LineFormat {
    LineFormat { name, row, provider: None, heading: None }
}

const fn objects(name: &'static str, provider: Provider, row: &'static str) -> LineFormat {
    LineFormat { provider: Some(provider), ..files(name, row) }
}

const fn by_folder(name: &'static str, heading: &'static str, row: &'static str) -> LineFormat {
    LineFormat { heading: Some(heading), ..files(name, row) }
}

/// The name of `du`'s format, whose rows may be folders and whose sizes have no unit.
pub(super) const DU: &str = "du";
/// The name of the format of a size, a space and a path. `du` looks the same once its tabs are
/// spaces.
pub(super) const SPACED: &str = "find -printf or rclone ls";
/// The name of the format of `find -ls`, which escapes odd bytes in a name as C does.
pub(super) const FIND_LS: &str = "find -ls";

#[rustfmt::skip]
pub(super) const FORMATS: &[LineFormat] = &[
    objects("s3cmd ls", S3, r"STAMP +(?:SIZE|(?<type>DIR)OBJ) +(?:ETAG +)?(?:CLASS +)?(?<path>s3://.*)"),
    objects("aws s3 ls --human-readable", S3, r"STAMP +(?<size>[\d.]+ (?:Bytes?|[KMGTP]iB)) "),
    objects("s5cmd ls", S3, r"(?<modified>\d{4}/\S+ \S+) +(?:CLASS +)?(?:ETAG +)?SIZE  "),
    objects("aws s3 ls", S3, r"(?<modified>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) +(?<size>\d[\d,]*) "),
    objects("gsutil or gcloud storage ls", Google, r" *(?<size>[\d.]+ ?\w*)  (?<modified>\S+Z)  (?<path>gs://.*?)(?:  metageneration=\d+)?(?:  etag=\S+)?$"),
    objects("az storage blob list", Azure, r"(?<path>.+?)  +(?:(?<isdir>True|False) +)?(?:Block|Append|Page)Blob +(?:(?<tier>[A-Z]\w+) +)?(?<size>\d+) .*?(?<modified>\d{4}-\S+)"),
    objects("azcopy list", Azure, r"(?:INFO: )?(?<path>.+?); +(?:LastModifiedTime: (?<modified>[^;]*); +|BlobAccessTier: (?<tier>\w*); +|\w+: [^;]*; +)*Content Length: (?<size>.+)"),
    objects("coscli ls", Tencent, r" +(?<path>.+?) +\| +(?<tier>\w+) +\| +(?<modified>\S+) +\|(?:[^|]*\|)? +(?<size>[\d.]+ *[KMGT]?)B"),
    files("ossutil ls", r"STAMP \S+ +(?<size>\d+) +(?<tier>\w+) +ETAG +"),
    files("b2 ls --long", r" *\S{20,} +(?:upload|hide) +STAMP +(?<size>\d+)  "),
    files("mc ls", r"\[STAMP \S+\] +SIZE (?:CLASS )?"),
    files("rclone lsl", r" *SIZE STAMP "),
    files("rclone lsf --format tsp", r"STAMP;(?<size>-?\d+);"),
    files("rclone lsf --format sp", r"(?<size>-?\d+);"),
    files("rclone lsf --format pst", r"(?<path>.+);(?<size>-?\d+)(?:;STAMP)?$"),
    files("rclone lsf --csv --format pst", r#"(?<csvpath>"(?:[^"]|"")+"|[^",]+),(?<size>-?\d+),STAMP(?:,CLASS?)?(?:,ETAG?)?$"#),
    files(FIND_LS, r" *(?<inode>\d+) +(?<kibibytes>\d+) LONG(?<size>\d+) (?<lsdate>\S+ +\d+ +[\d:]+) "),
    by_folder("ls -lR or hdfs dfs -ls -R", r"(.+):$", r"LONG(?<size>[\d.,]+(?: ?[kKMGTP])?) (?<lsdate>\d{4}-\S+ [\d:.]+(?: [-+]\d{4})?|\S+ +\S+ +[\d:]+) "),
    by_folder("Get-ChildItem", r" +\S+ ?: (.+?) *$", r"(?<mode>[-a-z]{5,10}) +(?:\S+ +\S+ +)??(?<modified>\d+[-/.]\d+[-/.]\d+ +\d+[:.]\d+(?:\W+[AP]M)?) +(?:(?<size>\d+) )?(?<path>.+?) *$"),
    files("find -printf", r"(?<size>\d+)\t(?<blocks>\d+)\t(?<modified>[^\t/]+)\t(?<atime>[^\t/]+)\t(?<owner>[^\t/]*)\t(?<inode>\d+):(?<links>\d+)\t"),
    files("find -printf", r"(?<size>[\d,]+)\t(?<blocks>[\d,]+)\t(?<modified>[^\t/]+)\t(?:(?<atime>[^\t/]+)\t(?:(?<owner>[^\t/]*)\t(?:\d+\t)?(?:(?<inode>\d+):(?<links>\d+)\t)?)?)?"),
    files("lfs find -printf", r"(?<size>\d+) (?<blocks>\d+) (?<modified>\d[-\d.:TZ]+) (?:(?<atime>\d[-\d.:TZ]+) (?:(?<owner>\d+) (?:\d+ )?(?:(?<inode>\d+):(?<links>\d+) )?)?)?"),
    files("find -printf", r"(?<size>[\d,]+)\t(?<modified>\d[-+\d.:TZE]{7,})\t"),
    files("lfs find -printf", r"(?<size>\d+) (?<modified>\d[-\d.:TZ]{8,}) "),
    files("gsutil du", r"(?<size>[\d.]+(?: \w+)?) +(?<path>gs://.*)"),
    files("hdfs dfs -du", r"(?<size>[\d.]+(?: [KMGTP])?)  +[\d.]+(?: [KMGTP])?  +"),
    files(DU, r" *SIZE(?:\t|  +)(?:STAMP(?:\t|  +))?"),
    files(SPACED, r" *SIZE +"),
];

/// The pattern of a folder whose contents a bucket's client has not listed.
pub(super) const PREFIX: &str = r" {20,}(?:PRE |DIR +)?(\S.*/) *$";
/// The pattern of lines that are not rows: headers, rules and totals.
pub(super) const NO_ROW: &str = r"[-+ \t]*$|\x1b| *(?i:total|file count|object number|found \d|info:|(?:unix)?mode )|\w+://.*:$|.*(?:\(s\) elapsed|\| DIR +\||TOTAL OBJECTS)|[bc][-rwx]{9}| *\d+ +\d+ [bc][-rwx]{9}";
