//! `tender plan`: work out what a run will need and cost.

mod files;
mod measured;
mod page;
mod tables;
mod text;
mod wording;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
pub(super) use measured::Measured;
use serde_json::json;
use tender_client::read_text;
use tender_cost::Book;
use tender_lifecycle::Books;
use tender_plan::{InputOrigin, Inputs, KEYS};
use tender_policy::{HOME, Invalid};
pub(super) use wording::size;

use super::Usage;
use crate::context::Context;
use crate::terminal::{self, TextTable};

#[derive(clap::Args)]
pub(crate) struct Plan {
    #[command(flatten)]
    scenario: Scenario,
    /// Write the pool settings that carry the plan out
    #[arg(long = "write-settings", value_name = "FILE")]
    settings: Option<PathBuf>,
    /// List every input, with its default
    #[arg(long)]
    keys: bool,
}

/// Any number may be a range, such as '30 to 90 min'.
#[derive(clap::Args, Default)]
#[group(skip)]
pub(crate) struct Scenario {
    /// Plan files. A later one overrides an earlier one, and flags override them all
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A count such as 70B, a config.json, a safetensors file, or a folder with either
    #[arg(long, allow_hyphen_values = true)]
    model: Option<String>,
    /// Tokens to train on, such as 1.5T
    #[arg(long, value_name = "COUNT", allow_hyphen_values = true)]
    tokens: Option<String>,
    /// GPUs, such as 64xH100
    #[arg(long, value_name = "N[xMODEL]", allow_hyphen_values = true)]
    gpus: Option<String>,
    /// Their model, if --gpus does not say [default: H100]
    #[arg(long, value_name = "MODEL")]
    gpu_type: Option<String>,
    /// Dollars for one GPU for one hour [default: the list price]
    #[arg(long, value_name = "USD", allow_hyphen_values = true)]
    gpu_price: Option<String>,
    /// Time spent computing, such as '3 weeks' [default: from the tokens]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    duration: Option<String>,
    /// The dataset's size [default: from the tokens]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    dataset: Option<String>,
    /// Between checkpoints: '30 min' or '500 steps' [default: by Young and Daly]
    #[arg(long, value_name = "DURATION", allow_hyphen_values = true)]
    every: Option<String>,
    /// Which checkpoints are kept [default: last=5,log]
    #[arg(long, value_name = "RULE")]
    keep: Option<String>,
    /// Which of them keep their optimizer state, in a pool [default: all]
    #[arg(long, value_name = "RULE")]
    keep_optimizer: Option<String>,
    /// Of a checkpoint's weights: fp32, bf16, fp16 or fp8 [default: bf16]
    #[arg(long, value_name = "TYPE")]
    precision: Option<String>,
    /// adamw, adam8bit, sgd, muon, adafactor or none [default: adamw]
    #[arg(long, value_name = "NAME")]
    optimizer: Option<String>,
    /// The home tier's price: dollars a month, as in 145/TB, or a listed name [default: s3-standard]
    #[arg(long, value_name = "PRICE")]
    price: Option<String>,
    /// The run's name, for --write-settings
    #[arg(long, value_name = "RUN")]
    name: Option<String>,
    /// Plan for a pool, and not for plain files
    #[arg(long)]
    tender: bool,
    /// Start from what a run in the pool measured
    #[arg(long, value_name = "RUN")]
    from_run: Option<String>,
    /// Any other input, such as run.utilisation=45%
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

fn usage(cause: Invalid) -> anyhow::Error {
    Usage(cause.0).into()
}

impl Scenario {
    pub(super) fn page(&self, context: &Context) -> Result<tender_web::page::Page> {
        let plan = tender_plan::Plan::of(&self.inputs(context, false)?)
            .map_err(|cause| self.fault(cause))?;
        let file =
            self.files.last().and_then(|file| Some(file.file_stem()?.to_string_lossy().into()));
        Ok(page::of(&plan, self.name.clone().or(file).or(self.from_run.clone())))
    }

    /// The error for an invalid plan. If the plan came from flags alone, it is a usage error.
    fn fault(&self, cause: Invalid) -> anyhow::Error {
        if self.files.is_empty() && self.from_run.is_none() { usage(cause) } else { cause.into() }
    }

    pub(super) fn has_file(&self, file: &Path) -> bool {
        self.files.iter().any(|own| super::is_same_file(own, file))
    }

    /// The plan in a file, for comparing with a run in a pool.
    pub(super) fn of_file(file: &Path, context: &Context) -> Result<tender_plan::Plan> {
        let inputs = Self { files: vec![file.into()], ..Self::default() }.inputs(context, true)?;
        tender_plan::Plan::of(&inputs).with_context(|| file.display().to_string())
    }

    fn inputs(&self, context: &Context, is_for_a_pool: bool) -> Result<Inputs> {
        let mut inputs = Inputs::default();
        inputs.settings = context.settings_if_any();
        if let Some(run) = &self.from_run {
            let pool = context.open_to_look()?;
            Measured::of(&Books::open(&pool)?, run)?.fill(&mut inputs)?;
        }
        for file in &self.files {
            let (text, shown) = (read_text(file)?, file.display().to_string());
            inputs.read(&text, &InputOrigin::File(shown.clone())).context(shown)?;
        }
        let is_count = |text: &&String| {
            text.trim_start().starts_with(|c: char| c.is_ascii_digit() || c == '-')
                && !text.contains(['/', '\\'])
                && !text.ends_with(".json")
                && !Path::new(text).exists()
        };
        let model_key = if self.model.iter().any(|text| is_count(&text)) {
            "model.parameters"
        } else {
            "model.file"
        };
        let has_terms = |text: &&String| {
            ["min", "free", "discount"].iter().any(|term| {
                text.split(',').skip(1).any(|part| part.trim().to_lowercase().starts_with(term))
            })
        };
        if let Some(text) = self.price.as_ref().filter(has_terms) {
            let cause = format!(
                "--price {text:?}: a plan takes such terms only from the pool's settings; put them in a [price.NAME] table there, and give --price NAME"
            );
            return Err(Usage(cause).into());
        }
        let (price_key, price) = match self.price.as_deref().filter(|text| text.contains('/')) {
            Some(text) => {
                let price = Book::of(&inputs.settings)?.typed(text).map_err(Usage)?;
                ("tier.home.usd_per_tb_month", Some(price.per_tb_month().round_dp(6).to_string()))
            }
            None => ("tier.home.price", self.price.clone()),
        };
        for (flag, key, typed) in [
            ("model", model_key, &self.model),
            ("tokens", "run.tokens", &self.tokens),
            ("gpus", "run.gpus", &self.gpus),
            ("gpu-type", "run.gpu", &self.gpu_type),
            ("gpu-price", "run.gpu_price", &self.gpu_price),
            ("duration", "run.duration", &self.duration),
            ("dataset", "dataset.size", &self.dataset),
            ("every", "checkpoint.every", &self.every),
            ("keep", "checkpoint.keep", &self.keep),
            ("keep-optimizer", "checkpoint.keep_optimizer", &self.keep_optimizer),
            ("precision", "checkpoint.precision", &self.precision),
            ("optimizer", "checkpoint.optimizer", &self.optimizer),
            ("price", price_key, &price),
            ("name", "run.name", &self.name),
        ] {
            let by_flag = |cause: Invalid| {
                Usage(format!(
                    "--{flag}: {}",
                    cause.0.split_once(": ").map_or(&*cause.0, |(_, rest)| rest)
                ))
            };
            typed.iter().try_for_each(|typed| {
                inputs.set(key, typed, &InputOrigin::Flag).map_err(by_flag)
            })?;
        }
        for pair in &self.set {
            let (key, typed) = pair
                .split_once('=')
                .ok_or_else(|| Usage(format!("--set {pair:?} has no value; write KEY=VALUE")))?;
            inputs.set(key, typed.trim().trim_matches('"'), &InputOrigin::Flag).map_err(usage)?;
        }
        if inputs.is_empty() {
            let cause = "there is nothing to plan; give a file, or flags such as --model 70B --tokens 1.5T --gpus 64xH100";
            return Err(Usage(cause.into()).into());
        }
        if self.tender || (is_for_a_pool && !inputs.has("pool.tender")) {
            inputs.set("pool.tender", "true", &InputOrigin::Flag)?;
        }
        take_home_price(&mut inputs)?;
        files::learn_models(&mut inputs)?;
        Ok(inputs)
    }
}

/// Gives the pool's price to a plan whose home tier has none.
fn take_home_price(inputs: &mut Inputs) -> Result<(), Invalid> {
    let is_priced =
        ["price", "usd_per_tb_month"].iter().any(|key| inputs.has(&format!("tier.home.{key}")));
    let Some(home) = inputs.settings.tiers.get(HOME).filter(|_| !is_priced).cloned() else {
        return Ok(());
    };
    let numbers = [
        ("usd_per_tb_month", home.usd_per_tb_month),
        ("redundancy", home.redundancy),
        ("licence_per_tb_month", home.licence_per_tb_month),
    ];
    let numbers = numbers.map(|(key, number)| (key, number.map(|number| number.to_string())));
    for (key, value) in
        numbers.into_iter().chain([("price", home.price.map(|name| name.into_inner()))])
    {
        let key = format!("tier.home.{key}");
        if let Some(value) = value.filter(|_| !inputs.has(&key)) {
            inputs.set(&key, &value, &InputOrigin::File("the pool's settings".into()))?;
        }
    }
    Ok(())
}

impl Plan {
    pub(super) fn execute(self, context: &Context) -> Result<()> {
        if self.keys {
            return list_keys(context.json);
        }
        let inputs = self.scenario.inputs(context, self.settings.is_some())?;
        let fault = |cause| self.scenario.fault(cause);
        let plan = tender_plan::Plan::of(&inputs).map_err(fault)?;
        if let Some(file) = &self.settings {
            if file == "-" || self.scenario.has_file(file) {
                return Err(Usage("--write-settings needs a file of its own".into()).into());
            }
            super::write_own(file, &tender_plan::Plan::settings(&inputs).map_err(fault)?)?;
            terminal::note(&format!(
                "wrote {0}; to use it: tender settings apply {0}",
                file.display()
            ));
        }
        if context.json { terminal::json(&plan) } else { terminal::print(&text::render(&plan)) }
    }
}

fn list_keys(as_json: bool) -> Result<()> {
    let rows = KEYS
        .iter()
        .map(|key| [key.name.replace('*', "NAME"), key.default.into(), key.meaning.into()]);
    if as_json {
        return terminal::json(&Vec::from_iter(rows.map(
            |[key, default, meaning]| json!({"key": key, "default": default, "meaning": meaning}),
        )));
    }
    let mut table = TextTable::new(["KEY", "DEFAULT", "MEANING"]);
    rows.for_each(|row| table.row(row));
    terminal::print(&table.to_string())
}
