//! What a run records of where it came from: its command, with secrets masked, and its git commit.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

const MASK: &str = "***";
/// Every client folds every attempt, so each stays small.
const COMMAND_BYTES_MAX: usize = 8192;
/// The last word of an option, variable or key that holds a secret.
const SECRET_WORDS: [&str; 14] = [
    "key",
    "apikey",
    "token",
    "secret",
    "password",
    "passwd",
    "pass",
    "passphrase",
    "credential",
    "credentials",
    "auth",
    "sig",
    "signature",
    "bearer",
];
/// The same, run together with the word before, as in `PGPASSWORD`.
const SECRET_ENDS: [&str; 7] =
    ["password", "passwd", "token", "secret", "apikey", "accesskey", "secretkey"];
/// How the tokens of Hugging Face, OpenAI and its kin, GitHub, GitLab, AWS, Slack and W&B begin.
const TOKEN_STARTS: [&str; 10] =
    ["hf_", "sk-", "ghp_", "gho_", "github_pat_", "glpat-", "AKIA", "ASIA", "xoxb-", "wandb_v1_"];
const TOKEN_BYTES_MIN: usize = 20;
/// A shorter value in the environment would mask ordinary words.
const VALUE_BYTES_MIN: usize = 8;

/// The program that takes the job where Tender cannot see it, if the command starts with one.
pub(crate) fn remote_launcher(command: &[OsString]) -> Option<&str> {
    const REMOTE: [&str; 9] =
        ["docker", "podman", "nerdctl", "sbatch", "srun", "ssh", "kubectl", "qsub", "bsub"];
    const WRAPPERS: [&str; 9] =
        ["sudo", "env", "exec", "nice", "nohup", "time", "timeout", "sh", "bash"];
    let words =
        command.iter().filter_map(|argument| argument.to_str()).flat_map(str::split_whitespace);
    let is_option = |word: &&str| {
        word.contains('=') || word.starts_with(|c: char| c == '-' || c.is_ascii_digit())
    };
    let mut programs = words
        .filter(|word| !is_option(word))
        .filter_map(|word| Path::new(word).file_name()?.to_str());
    programs.find(|program| !WRAPPERS.contains(program)).filter(|program| REMOTE.contains(program))
}

/// Of the repository that holds the current folder.
pub(crate) fn git_commit() -> Option<String> {
    let output = Command::new("git")
        .args(["rev-parse", "--verify", "--quiet", "HEAD"])
        .stdin(Stdio::null())
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

pub(crate) fn masked(command: &[OsString]) -> Vec<String> {
    let secrets = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(names_a_secret));
    let secrets: Vec<_> = secrets
        .filter_map(|(_, value)| value.into_string().ok())
        .filter(|value| value.len() >= VALUE_BYTES_MIN)
        .collect();
    let mut room = COMMAND_BYTES_MAX;
    let fit = |mut argument: String| {
        let had = std::mem::replace(&mut room, 0);
        room = had.saturating_sub(argument.len() + 1);
        if argument.len() > had {
            argument.replace_range(argument.floor_char_boundary(had).., "…");
        }
        (had > 0).then_some(argument)
    };
    mask(command.iter().map(|argument| argument.to_string_lossy().into()), &secrets)
        .map_while(fit)
        .collect()
}

fn names_a_secret(name: &str) -> bool {
    let last =
        name.rsplit(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty()).unwrap_or_default();
    // In `apiKey`, the last word starts at the last capital.
    let tail = &last[last.rfind(char::is_uppercase).unwrap_or(0)..];
    let is_word = |word: &&str| SECRET_WORDS.iter().any(|secret| word.eq_ignore_ascii_case(secret));
    [last, tail].iter().any(is_word)
        || SECRET_ENDS.iter().any(|end| last.to_lowercase().ends_with(end))
}

fn mask<'a>(
    command: impl Iterator<Item = String> + 'a,
    secrets: &'a [String],
) -> impl Iterator<Item = String> + 'a {
    let mut is_value = false;
    command.map(move |argument| {
        let is_option = argument.starts_with('-');
        let announces = is_option && !argument.contains(['=', ' ']) && names_a_secret(&argument);
        if std::mem::replace(&mut is_value, announces) && !argument.starts_with("--") {
            return MASK.into();
        }
        match argument
            .split_once('=')
            .filter(|(name, _)| !name.contains([' ', '?']) && names_a_secret(name))
        {
            // An option's value is all the rest. A variable's may be the start of a script.
            Some((name, _)) if is_option || name.contains(char::is_lowercase) => {
                format!("{name}={MASK}")
            }
            _ => mask_within(
                &secrets.iter().fold(argument, |text, secret| text.replace(secret, MASK)),
            ),
        }
    })
}

/// For a script, a URL or a line of JSON.
fn mask_within(text: &str) -> String {
    let is_wordy = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    let (mut masked, mut rest) = (String::new(), text);
    while let Some(start) = rest.find(is_wordy) {
        masked += &rest[..start];
        let (word, after) = rest[start..]
            .split_at(rest[start..].find(|c| !is_wordy(c)).unwrap_or(rest.len() - start));
        let is_token = word.len() >= TOKEN_BYTES_MIN
            && TOKEN_STARTS.iter().any(|start| word.starts_with(start))
            && !word.contains('.');
        masked += if is_token { MASK } else { word };
        let (kept, hidden) = hidden_after(word, after).unwrap_or_default();
        masked.extend([&after[..kept], if hidden > 0 { MASK } else { "" }]);
        rest = &after[kept + hidden..];
    }
    masked + rest
}

/// How many bytes after a word lead up to a secret, and how many are the secret.
fn hidden_after(word: &str, after: &str) -> Option<(usize, usize)> {
    if let Some(address) = after.strip_prefix("://") {
        return Some((3, address.split(['/', ' ']).next()?.rfind('@')?));
    }
    let unquoted = after.trim_start_matches(['"', '\'']);
    let is_assigned = unquoted.trim_start().starts_with(['=', ':']);
    let is_followed = after.starts_with(' ') && (word.starts_with('-') || word == "Bearer");
    let value = unquoted.trim_start_matches([' ', '=', ':']);
    if !(names_a_secret(word) && (is_assigned || is_followed)) || value.starts_with("--") {
        return None;
    }
    let kept = after.len() - value.len();
    Some(match value.chars().next()? {
        quote @ ('"' | '\'') => (kept + 1, value[1..].find(quote).unwrap_or(value.len() - 1)),
        _ => (kept, value.find([' ', '\n', '&', ';', '"', '\'']).unwrap_or(value.len())),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_and_the_rest_is_kept() {
        for (command, expected) in [
            (
                "--hub_token|two words|--max_tokens|9|--tokenizer|gpt2",
                "--hub_token|***|--max_tokens|9|--tokenizer|gpt2",
            ),
            (
                "--api-key=a b|wandb.apiKey=c|--use_auth_token|--lr|3",
                "--api-key=***|wandb.apiKey=***|--use_auth_token|--lr|3",
            ),
            (
                "HF_TOKEN='a b' python t.py --password x --lr 3",
                "HF_TOKEN='***' python t.py --password *** --lr 3",
            ),
            ("s3://me:pw@host/a@b?sig=x&v=1", "s3://***@host/a@b?sig=***&v=1"),
            (
                r#"{"secret": "x", "n": 1}|Authorization: Bearer abc"#,
                r#"{"secret": "***", "n": 1}|Authorization: Bearer ***"#,
            ),
            (
                "hf_abcdefghijklmnopqrstuvwxyz|hf_train_on_everything.py|from-the-env!",
                "***|hf_train_on_everything.py|***!",
            ),
        ] {
            let secrets = ["from-the-env".into()];
            assert_eq!(
                Vec::from_iter(mask(command.split('|').map(String::from), &secrets)).join("|"),
                expected
            );
        }
    }

    #[test]
    fn a_remote_launcher_is_found_behind_wrappers() {
        for (command, expected) in [
            ("sudo|-E|/usr/bin/docker|run", Some("docker")),
            ("sh|-c|A=1 ssh host", Some("ssh")),
            ("python|ssh", None),
        ] {
            assert_eq!(
                remote_launcher(&Vec::from_iter(command.split('|').map(OsString::from))),
                expected
            );
        }
    }
}
