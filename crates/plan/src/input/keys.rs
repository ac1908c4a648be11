//! Every input, with its default.

use tender_policy::{Invalid, did_you_mean};

use super::kind::InputKind::{self, *};

/// One input of a plan. `*` stands for a name of the user's. A default in brackets is worked out
/// from other inputs.
#[derive(Debug)]
pub struct InputKey {
    pub name: &'static str,
    pub(crate) kind: InputKind,
    pub default: &'static str,
    pub meaning: &'static str,
}

const fn key(
    name: &'static str,
    kind: InputKind,
    default: &'static str,
    meaning: &'static str,
) -> InputKey {
    InputKey { name, kind, default, meaning }
}

const MANY: InputKind = Count(1e3, 1e18);
const FEW: InputKind = Count(1.0, 1e7);
const SPAN: InputKind = Time(0.001);
const PART: InputKind = Share(0.0001);
const OPTIMIZERS: [&str; 7] = ["adamw", "adam", "adam8bit", "sgd", "muon", "adafactor", "none"];

#[rustfmt::skip]
pub static KEYS: &[InputKey] = &[
    key("run.name", Text, "", "The run, or the start of the sweep's names, for --write-settings"),
    key("run.model", Text, "(the only one)", "Which model it trains"),
    key("run.tokens", MANY, "", "Tokens to train on, in all"),
    key("run.gpus", FEW, "", "GPUs: 64, or 64xH100"),
    key("run.gpu", Text, "H100", "Their model"),
    key("run.gpu_price", Usd, "(the list price)", "For one, for an hour"),
    key("run.tflops", Number(0.001, 1e6), "(the model's)", "One's dense bf16 peak"),
    key("run.utilisation", PART, "40%", "The share of that peak that training reaches (MFU)"),
    key("run.gpus_per_node", FEW, "8", "GPUs in one machine"),
    key("run.provider", Text, "(the home tier's)", "Where it runs. Reads from another provider pay egress"),
    key("run.duration", SPAN, "(from the tokens, else 30 d)", "Time spent computing. Waits add to it"),
    key("run.tokens_per_step", Count(1.0, 1e12), "4194304", "Over all GPUs"),
    key("run.epochs", Number(0.0001, 1e6), "1", "Passes over the datasets"),
    key("run.reads", Bytes, "(datasets × epochs)", "What the loader reads, in all"),
    key("run.sweep", Count(1.0, 1e5), "1", "Runs like this one, side by side, on the same datasets"),
    key("checkpoint.precision", Precision, "bf16", "Of its weights"),
    key("checkpoint.optimizer", Choice(&OPTIMIZERS), "adamw", "sgd has momentum"),
    key("checkpoint.master", Switch, "true", "Whether the optimizer works on an fp32 copy of the weights"),
    key("checkpoint.bytes_per_parameter", Number(0.01, 1e3), "(from those three)", "Weights and optimizer state"),
    key("checkpoint.parameters", MANY, "(the model's)", "Those that are saved: fewer for LoRA"),
    key("checkpoint.size", Bytes, "(from those two)", "Of one checkpoint"),
    key("checkpoint.every", SPAN, "(by Young and Daly)", "Time of computing between saves, or '500 steps'"),
    key("checkpoint.steps", Count(1.0, 1e9), "(from the tokens, else 500)", "Steps between saves"),
    key("checkpoint.count", Count(0.0, 1e9), "", "Saves in all, in place of every"),
    key("checkpoint.keep", Rule, "last=5,log", "A keep rule"),
    key("checkpoint.keep_optimizer", Rule, "", "Those that keep their optimizer state, under Tender"),
    key("checkpoint.background", Switch, "false", "Save to the node's disk, and upload meanwhile. Tender always does"),
    key("checkpoint.stall", Time(0.0), "(from the rates)", "How long a save holds the job up"),
    key("checkpoint.within", SPAN, "60 s", "How long a save should take"),
    key("checkpoint.tier", Text, "home", "Where they are kept"),
    key("checkpoint.tier_after", Text, "", "Where they move when the run has ended"),
    key("failures.per_1000_node_days", Number(0.0001, 1e6), "6.5", "As Meta reported for an A100 cluster"),
    key("failures.every", Time(1.0), "(from that rate)", "The job's mean time between failures"),
    key("failures.restart", Time(0.0), "10 min", "From a failure until it computes again"),
    key("model.*.file", Text, "", "A config.json, a safetensors file, or a folder with either"),
    key("model.*.parameters", MANY, "(from the file)", "In all"),
    key("model.*.active_parameters", MANY, "(all of them)", "Those that work on each token"),
    key("model.*.kv_per_token", Bytes, "(from the file)", "KV cache, at 16 bits"),
    key("model.*.vocabulary", Count(1.0, 1e9), "(from the file)", "Over 65,536, a token takes 4 bytes"),
    key("model.*.precision", Precision, "bf16", "fp32, bf16, fp16, fp8, int8, or int4 at 0.55 bytes"),
    key("model.*.size", Bytes, "(from the parameters)", "Of its weights"),
    key("model.*.copies", Count(0.0, 1e7), "1", "Models or revisions of this size"),
    key("model.*.quantised", Precisions, "", "Further copies, such as int8,int4"),
    key("model.*.tier", Text, "home", "Where it is kept"),
    key("adapter.*.size", Bytes, "", "Of one LoRA adapter"),
    key("adapter.*.count", Count(0.0, 1e9), "1", "How many are kept"),
    key("adapter.*.tier", Text, "home", "Where they are kept"),
    key("dataset.*.size", Bytes, "(from the tokens)", "Of one version"),
    key("dataset.*.tokens", MANY, "(the run's ÷ epochs)", "In one version"),
    key("dataset.*.bytes_per_token", Number(0.01, 1e6), "(2, or 4 by the vocabulary)", "As stored"),
    key("dataset.*.files", Count(1.0, 1e12), "", "In one version. Each costs a request, unless Tender packs them"),
    key("dataset.*.copies", Count(0.0, 1e7), "1", "Of every version"),
    key("dataset.*.versions", FEW, "1", "Those that are kept"),
    key("dataset.*.changed", Share(0.0), "20%", "What is new in each later version, under Tender"),
    key("dataset.*.stored_as", PART, "(13 bits a token, else 100%)", "Its size under Tender"),
    key("dataset.*.read", Switch, "true", "Whether the run reads it"),
    key("dataset.*.tier", Text, "home", "Where it is kept"),
    key("artifact.*.size", Bytes, "", "Held from the start"),
    key("artifact.*.times_data", Number(0.0, 1e6), "", "The same, as a multiple of the datasets"),
    key("artifact.*.per_run", Bytes, "", "Written evenly through each run"),
    key("artifact.*.tier", Text, "home", "Where they are kept"),
    key("index.*.vectors", Count(1.0, 1e15), "", "Of an embedding index"),
    key("index.*.dimensions", FEW, "", "Of each vector"),
    key("index.*.precision", Precision, "fp32", "Of each value"),
    key("index.*.overhead", Share(0.0), "0%", "What its graph or lists add"),
    key("index.*.tier", Text, "home", "Where it is kept"),
    key("tier.*.price", Text, "(s3-standard for home)", "A name from `tender settings prices`"),
    key("tier.*.usd_per_tb_month", Usd, "", "In its place, for hardware of your own"),
    key("tier.*.redundancy", Number(1.0, 10.0), "1", "Raw bytes for each stored byte"),
    key("tier.*.licence_per_tb_month", Usd, "", "Its software"),
    key("tier.*.staff_per_month", Usd, "", "The time of those who run it"),
    key("tier.*.size", Bytes, "", "The raw capacity that it has"),
    key("tier.*.fill", PART, "80%", "How full it may get. The rest is headroom"),
    key("tier.*.write", Rate, "", "Its own limit, for all nodes together"),
    key("tier.*.read", Rate, "", "The same, for reads"),
    key("tier.*.latency", Time(0.0), "", "Of opening one file"),
    key("tier.*.local", Switch, "false", "Whether it is the nodes' own disks"),
    key("tier.*.throughput", Rate, "(what the run needs)", "To size a managed Lustre for"),
    key("tier.*.soft_delete", Time(0.0), "(7 d on Google Cloud Storage)", "How long deleted bytes are still billed"),
    key("tier.*.drive", Bytes, "", "The size of one drive"),
    key("tier.*.drives", FEW, "(from the capacity)", "How many there are"),
    key("tier.*.drive_failures", Share(0.0), "1.5%", "The share that fail in a year"),
    key("tier.*.rebuild_rate", Rate, "200 MB/s", "Of one drive"),
    key("tier.*.rebuild", SPAN, "(from that rate)", "The time to rebuild one"),
    key("tier.*.repair", Usd, "$600", "A new drive, and the time to fit it"),
    key("tier.*.url", Text, "", "Its place, for --write-settings"),
    key("tier.*.class", Text, "", "Its storage class, for --write-settings"),
    key("node.disk", Bytes, "", "Free space on each node"),
    key("node.write", Rate, "2 GB/s", "To a node's disk"),
    key("node.copy", Rate, "10 GB/s", "Of tensors to its memory, in a deferred save"),
    key("node.read", Rate, "3 GB/s", "From it"),
    key("node.encode", Rate, "1.4 GB/s", "Tender's codec, on one node"),
    key("network.storage", Rate, "25 Gbps", "Between one node and the storage"),
    key("network.internet", Rate, "1 Gbps", "For pulls from the Hub"),
    key("network.pull_within", SPAN, "1 h", "How long pulling the models should take"),
    key("network.egress", Bytes, "", "What leaves the home tier for the internet"),
    key("network.egress_free", Bytes, "0", "What is left of a free allowance"),
    key("network.egress_per_gib", Usd, "(the home tier's)", "$0.02 to another region"),
    key("pool.tender", Switch, "false", "Plan for a pool, and not for plain files"),
    key("pool.checkpoints_stored_as", Number(0.0001, 2.0), "(by precision)", "Stored bytes ÷ a checkpoint's size"),
    key("pool.trash", Time(0.0), "1 d", "How long a pruned checkpoint stays in the trash"),
    key("inference.model", Text, "(the run's)", "Which model is served"),
    key("inference.precision", Precision, "(the model's)", "Of the copy that is served"),
    key("inference.replicas", FEW, "1", "Servers, in all"),
    key("inference.zones", Count(1.0, 1e3), "1", "Over which they are spread"),
    key("inference.gpus", FEW, "1", "Of one replica, at the run's price"),
    key("inference.starts_per_day", Number(0.0, 1e5), "1", "Cold starts of each replica"),
    key("inference.context", Count(1.0, 1e9), "8192", "Tokens in one conversation"),
    key("inference.conversations", FEW, "16", "On one replica at once"),
    key("option.nvme.usd_per_tb_month", Usd, "$42.50", "Local NVMe, all in"),
    key("option.nfs.usd_per_tb_month", Usd, "$50", "An NFS server on flash, with redundancy"),
    key("option.nfs.rate", Rate, "1 GB/s", "For all nodes together"),
    key("option.nfs.latency", Time(0.0), "1 ms", "Of opening one file"),
    key("option.smr.usd_per_tb_month", Usd, "$10", "Shingled disks, with redundancy"),
    key("option.smr.rate", Rate, "2 GB/s", "For all nodes together"),
    key("option.smr.latency", Time(0.0), "15 ms", "Of opening one file"),
    key("option.bucket.price", Text, "(the home tier's, if a bucket)", "With or without Tender"),
    key("option.bucket.rate", Rate, "500 MB/s", "For one node, and of any tier in a bucket that has no rate"),
    key("option.bucket.latency", Time(0.0), "30 ms", "Of opening one file through FUSE"),
    key("option.bucket.per_save", Time(0.0), "20 s", "What multipart uploads and renames add through FUSE"),
    key("option.cache.usd_per_gib_hour", Usd, "$0.0001233", "A zonal cache, at Google's price"),
    key("option.cache.fill_per_gib", Usd, "$0.0032", "Once a month in each zone"),
    key("option.cache.read_per_gib", Usd, "$0.0006", "For each cold start"),
    key("option.cache.rate", Rate, "2 GB/s", "For one replica"),
    key("option.serve.usd_per_month", Usd, "$250", "A machine in each zone for `tender serve`"),
    key("option.serve.rate", Rate, "1 GB/s", "For one replica"),
];

/// Pairs of rival keys. Setting the first drops the second, if that came from an earlier source.
pub(crate) const RIVALS: [(&str, &str); 14] = [
    ("checkpoint.every", "checkpoint.count"),
    ("checkpoint.count", "checkpoint.every"),
    ("checkpoint.precision", "checkpoint.bytes_per_parameter"),
    ("checkpoint.optimizer", "checkpoint.bytes_per_parameter"),
    ("checkpoint.precision", "checkpoint.size"),
    ("checkpoint.optimizer", "checkpoint.size"),
    ("checkpoint.bytes_per_parameter", "checkpoint.size"),
    ("run.gpu", "run.gpu_price"),
    ("model.*.parameters", "model.*.file"),
    ("model.*.file", "model.*.parameters"),
    ("tier.*.price", "tier.*.usd_per_tb_month"),
    ("tier.*.price", "tier.*.redundancy"),
    ("tier.*.price", "tier.*.licence_per_tb_month"),
    ("tier.*.usd_per_tb_month", "tier.*.price"),
];

/// Splits a key into its table, the user's name for the entry, and a field. The name may hold dots.
pub(crate) fn parts(path: &str) -> (&str, Option<&str>, &str) {
    let (table, rest) = path.split_once('.').unwrap_or((path, ""));
    rest.rsplit_once('.').map_or((table, None, rest), |(name, field)| (table, Some(name), field))
}

pub(crate) fn is_named(table: &str) -> bool {
    KEYS.iter().any(|key| matches!(parts(key.name), (own, Some("*"), _) if own == table))
}

impl InputKey {
    pub(crate) fn find(path: &str) -> Result<&'static Self, Invalid> {
        let (table, name, field) = parts(path);
        let beside = || {
            KEYS.iter().filter(move |key| {
                let (own_table, own_name, _) = parts(key.name);
                own_table == table && (own_name == name || own_name == name.and(Some("*")))
            })
        };
        beside().find(|key| parts(key.name).2 == field).ok_or_else(|| {
            let elsewhere = KEYS.iter().find(|key| [field, table].contains(&parts(key.name).2));
            let hint = [
                did_you_mean(field, beside().map(|key| parts(key.name).2)),
                elsewhere.map_or(String::new(), |key| {
                    format!("; did you mean `{}`?", key.name.replace('*', "NAME"))
                }),
                did_you_mean(
                    table,
                    KEYS.iter().map(|key| parts(key.name).0).filter(|own| *own != table),
                ),
            ];
            let hint = hint.into_iter().find(|hint| !hint.is_empty());
            let hint = hint.unwrap_or("; `tender plan --keys` lists them".into());
            Invalid(format!("unknown key `{path}`{hint}"))
        })
    }

    pub(crate) fn fixed_default(&self) -> Option<&'static str> {
        Some(self.default).filter(|text| !text.is_empty() && !text.starts_with('('))
    }
}

#[test]
fn every_default_is_a_value_of_its_key() {
    for key in KEYS {
        assert!(key.fixed_default().is_none_or(|text| key.kind.parse(text).is_ok()), "{key:?}");
    }
    for name in RIVALS.iter().flat_map(|(a, b)| [a, b]) {
        assert!(InputKey::find(name).is_ok(), "{name}");
    }
}
