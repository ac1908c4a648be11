//! What `--help` adds to the commands' own descriptions: their groups, and examples.

use std::fmt::Write;

use clap::Command;

/// Each command, in the order of the help, under the job that it is for.
const GROUPS: [(&str, &str); 7] = [
    ("Train", "run status flush"),
    ("Find a checkpoint", "ls show diff files watch note tag"),
    ("Store and load", "put get export cat mount warm serve copy"),
    ("See what it costs", "cost report advise plan audit estate"),
    ("Free space", "tidy rm undelete thaw adopt"),
    ("Look after a pool", "settings verify rename"),
    ("Set up", "init doctor completions"),
];

/// The examples. Each is shown in the help of the command that it begins with.
#[rustfmt::skip]
const EXAMPLES: &[(&str, &str)] = &[
    ("run --name sft-1 --out out/ -- python train.py", "train; the same command resumes"),
    ("run --name sft-2 --out out/ --keep last=5,log --data fineweb:data/ -- python train.py", ""),
    ("status sft-1", "is it running, and is its last save stored?"),
    ("flush sft-1", "before you give the machine back"),
    ("ls sft-1", "its checkpoints"),
    ("ls sweep/ --sort eval_loss", "the best checkpoint of each run"),
    ("show sweep/@best=eval_loss", ""),
    ("diff sft-1@1 sft-1@2", ""),
    ("files sft-1/output", "the logs, and a model from save_pretrained"),
    ("watch sft-1 -- python evaluate.py {}", ""),
    ("note sft-1@step=500 --metric mmlu=0.61", ""),
    ("tag sft-1@step=500 release", "rules never prune a tagged version"),
    ("put corpus/ fineweb", ""),
    ("put hf://HuggingFaceTB/SmolLM2-135M base", ""),
    ("get sft-1 checkpoint/", "the newest checkpoint"),
    ("get sft-1/output model/", "the logs, and a model from save_pretrained"),
    ("export sft-1 model/ --dtype bf16", ""),
    ("cat sft-1 config.json", ""),
    ("mount fineweb data/", ""),
    ("warm fineweb", ""),
    ("serve", "then set HF_ENDPOINT=http://127.0.0.1:7420"),
    ("copy sft-1 --to s3://team/pool", ""),
    ("cost sft-1", "one run's bill"),
    ("cost --by team --period 2026-11", ""),
    ("report sft-1 -o sft-1.html", ""),
    ("report audit /scratch", ""),
    ("report estate s3://team/pool /scratch", ""),
    ("report plan --model 70B --tokens 1.5T --gpus 64xH100", ""),
    ("advise", ""),
    ("plan --model 70B --tokens 1.5T --gpus 64xH100", ""),
    ("audit /scratch --price 145/TB", ""),
    ("audit s3://lab/runs", ""),
    ("estate s3://team/pool s3://lab/runs /scratch", ""),
    ("tidy", "show what would go"),
    ("tidy --apply", "do it"),
    ("rm sft-1@3", "one version"),
    ("rm --run sft-1", "a whole run"),
    ("undelete sft-1@3", ""),
    ("thaw sft-1@3 --wait", ""),
    ("adopt /scratch/runs --prefix old --dry-run", ""),
    ("settings show", ""),
    ("settings apply settings.toml --dry-run", ""),
    ("settings prices", ""),
    ("verify --deep", ""),
    ("rename sft-1 llama/sft-1", ""),
    ("init s3://team/pool --save", ""),
    ("init 's3://team/pool?endpoint=https://minio.example.com'", "on MinIO, R2 or Ceph"),
    ("doctor --dir /scratch", ""),
    ("completions bash", ""),
];

pub(crate) fn arranged(tender: Command) -> Command {
    let (heading, literal) =
        (*tender.get_styles().get_header(), *tender.get_styles().get_literal());
    let mut groups = String::new();
    for (job, names) in GROUPS {
        let _ = writeln!(groups, "{heading}{job}:{heading:#}");
        for command in names.split(' ').filter_map(|name| tender.find_subcommand(name)) {
            let (name, about) =
                (command.get_name(), command.get_about().cloned().unwrap_or_default());
            let _ = writeln!(groups, "  {literal}{name:11}{literal:#}  {about}");
        }
        groups.push('\n');
    }
    let template = format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{groups}{heading}Options:{heading:#}\n{{options}}\n\n\
         Each command has examples: tender COMMAND --help"
    );
    tender.help_template(template).mut_subcommands(|command| with_examples(command, ""))
}

/// Adds examples to a command's help. `above` is the words before its name, each with a space after
/// it.
fn with_examples(command: Command, above: &str) -> Command {
    let words = format!("{above}{} ", command.get_name());
    let own =
        Vec::from_iter(EXAMPLES.iter().filter(|(line, _)| format!("{line} ").starts_with(&words)));
    let explained = own.iter().filter(|(_, purpose)| !purpose.is_empty());
    let width = explained.map(|(line, _)| line.len()).max().unwrap_or(0);
    let heading = command.get_styles().get_header();
    let mut text = command.get_after_help().map_or(String::new(), |more| format!("{more}\n\n"));
    let _ = write!(text, "{heading}Example{}:{heading:#}", if own.len() > 1 { "s" } else { "" });
    for (line, purpose) in own {
        let _ = if purpose.is_empty() {
            write!(text, "\n  tender {line}")
        } else {
            write!(text, "\n  tender {line:width$}  # {purpose}")
        };
    }
    command.after_help(text).mut_subcommands(|below| with_examples(below, &words))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_one_group_and_has_an_example() {
        let tender = crate::command_line();
        let mut grouped = Vec::from_iter(GROUPS.iter().flat_map(|(_, names)| names.split(' ')));
        let mut names = Vec::from_iter(tender.get_subcommands().map(Command::get_name));
        grouped.sort();
        names.sort();
        assert_eq!(grouped, names);
        let mut commands = Vec::from_iter(tender.get_subcommands());
        while let Some(command) = commands.pop() {
            assert!(
                command.get_after_help().unwrap().to_string().contains("\n  tender "),
                "{command}"
            );
            commands.extend(command.get_subcommands());
        }
    }

    #[test]
    fn every_example_parses() {
        for (line, _) in EXAMPLES {
            let words = ["tender"].into_iter().chain(line.split(' '));
            crate::command_line().try_get_matches_from(words).unwrap();
        }
    }
}
