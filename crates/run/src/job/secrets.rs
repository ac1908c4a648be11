//! Masking the secrets in a command, by the names that introduce them and by their own shapes.
//!
//! The arguments are read as one text, so that a script after `sh -c` is treated like the rest.

use std::ffi::OsString;
use std::ops::Range;

use tender_layouts::is_token;

const MASK: &str = "***";
/// The separator between arguments, none of which can contain it.
const BREAK: char = '\0';
const COMMAND_BYTES_MAX: usize = 8192;

/// The last word of an option, variable or key that holds a secret.
const LAST_WORDS: [&str; 14] = [
    "key",
    "keys",
    "token",
    "pass",
    "pw",
    "auth",
    "authorization",
    "sig",
    "signature",
    "bearer",
    "pat",
    "dsn",
    "cookie",
    "creds",
];
/// Words that mark a name as a secret's wherever they are in it, as in `secret_key_base`.
const ANY_WORDS: [&str; 10] = [
    "secret",
    "password",
    "passwd",
    "pwd",
    "passphrase",
    "credential",
    "credentials",
    "apikey",
    "webhook",
    "accesskey",
];
/// Endings that mark a secret's name even when joined to the word before, as in `PGPASSWORD`.
const ENDS: [&str; 12] = [
    "password",
    "passwd",
    "dbpass",
    "token",
    "secret",
    "apikey",
    "accesskey",
    "secretkey",
    "accountkey",
    "authkey",
    "privatekey",
    "wandbkey",
];
/// The words that come between `Authorization:` and the secret.
const SCHEMES: [&str; 3] = ["bearer", "basic", "token"];
/// The last word of a name whose value only says where something is, or which it is.
const HARMLESS_WORDS: [&str; 13] = [
    "file", "path", "dir", "name", "id", "revision", "rev", "commit", "sha", "hash", "checkout",
    "py", "sh",
];
/// The shortest run that is taken for a random key. A shorter one may look random by chance.
const RANDOM_BYTES_MIN: usize = 20;
const HEX_BYTES_MIN: usize = 32;
/// The shortest environment value that is masked. A shorter one would mask ordinary words.
const VALUE_BYTES_MIN: usize = 8;

pub(crate) fn masked(command: &[OsString]) -> Vec<String> {
    // The shell's `PWD` is a folder.
    let is_secret = |name: &str| names_a_secret(name) && !matches!(name, "PWD" | "OLDPWD");
    let known = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_secret));
    let known = known.filter_map(|(_, value)| value.into_string().ok());
    let known = Vec::from_iter(known.filter(|value| value.len() >= VALUE_BYTES_MIN));
    let arguments = Vec::from_iter(command.iter().map(|argument| argument.to_string_lossy()));
    let mut text = arguments.join(&BREAK.to_string());
    // Mask well past what is kept, so that a secret at the cut is still seen whole.
    text.truncate(text.floor_char_boundary(4 * COMMAND_BYTES_MAX));
    let mut text = mask(&text, &known);
    if text.len() > COMMAND_BYTES_MAX {
        text.replace_range(text.floor_char_boundary(COMMAND_BYTES_MAX).., "…");
    }
    text.split(BREAK).map(String::from).collect()
}

fn mask(text: &str, known: &[String]) -> String {
    let known = known
        .iter()
        .flat_map(|secret| text.match_indices(secret).map(|(at, _)| at..at + secret.len()));
    let words = runs_of(text, |c| c.is_alphanumeric() || "_-.".contains(c));
    let introduced = words.iter().filter_map(|word| introduced_by(text, word.clone()));
    let prefixed = words.iter().filter(|word| is_token(&text[(*word).clone()])).cloned();
    let addresses = text.match_indices("://").flat_map(|(at, _)| secrets_in_url(text, at + 3));
    let mut hidden = Vec::from_iter(
        known
            .chain(introduced)
            .chain(prefixed)
            .chain(addresses)
            .chain(bare_passwords(text))
            .chain(random_runs(text)),
    );
    hidden.retain(|range| !range.is_empty());
    hidden.sort_by_key(|range| range.start);
    let (mut masked, mut end) = (String::new(), 0);
    for range in hidden {
        if range.start > end || masked.is_empty() {
            masked += &text[end..range.start];
            masked += MASK;
        }
        end = end.max(range.end);
    }
    masked + &text[end..]
}

fn runs_of(text: &str, belongs: impl Fn(char) -> bool) -> Vec<Range<usize>> {
    let start_of = |run: &str| run.as_ptr() as usize - text.as_ptr() as usize;
    let runs = text.split(|c| !belongs(c)).filter(|run| !run.is_empty());
    runs.map(|run| start_of(run)..start_of(run) + run.len()).collect()
}

/// The words of a name, in lower case. `apiKey` is two.
fn words_in(name: &str) -> Vec<String> {
    let parts = name.as_bytes().split(|byte| !byte.is_ascii_alphabetic());
    let words = parts
        .flat_map(|part| part.chunk_by(|a, b| !(a.is_ascii_lowercase() && b.is_ascii_uppercase())));
    words.map(|word| String::from_utf8_lossy(word).to_lowercase()).collect()
}

fn is_harmless(name: &str) -> bool {
    words_in(name).last().is_some_and(|last| HARMLESS_WORDS.contains(&last.as_str()))
}

fn names_a_secret(name: &str) -> bool {
    let mut words = words_in(name);
    words.pop_if(|last| ["value", "val", "str", "string"].contains(&last.as_str()));
    let is_last = |last: &String| {
        LAST_WORDS.contains(&last.as_str()) || ENDS.iter().any(|end| last.ends_with(end))
    };
    words.last().is_some_and(is_last)
        || !is_harmless(name) && words.iter().any(|word| ANY_WORDS.contains(&word.as_str()))
}

/// The value that starts here: a whole argument, what is in quotes, or else up to a separator.
fn value_at(text: &str, start: usize) -> Range<usize> {
    let until = |start: usize, ends: &[char]| {
        start..start + text[start..].find(ends).unwrap_or(text.len() - start)
    };
    match text[start..].chars().next() {
        _ if text[..start].ends_with(BREAK) => until(start, &[BREAK]),
        Some(quote @ ('"' | '\'')) => until(start + 1, &[quote, BREAK]),
        _ if text[start..].starts_with("\\\"") => until(start + 2, &['\\', BREAK]),
        _ => until(start, &[' ', '\t', '\n', '&', ';', '"', '\'', BREAK]),
    }
}

/// The secret that a word says comes next.
fn introduced_by(text: &str, at: Range<usize>) -> Option<Range<usize>> {
    let (before, word, after) = (&text[..at.start], &text[at.clone()], &text[at.end..]);
    let value_after = |gap: &str| value_at(text, text.len() - gap.len());
    let gap = [' ', '\t', BREAK];
    // A script's line may go on after a backslash.
    let next =
        Some(after.trim_start_matches(gap).trim_start_matches("\\\n").trim_start_matches(gap))
            .filter(|next| next.len() < after.len() && !next.starts_with("--"))
            .map(value_after);
    let needs_password =
        || ["sshpass", "login", "mysql", "psql"].iter().any(|program| before.contains(program));
    let is_scheme = |word: &str| SCHEMES.iter().any(|scheme| word.eq_ignore_ascii_case(scheme));
    let is_value = |value: &Range<usize>| !text[value.clone()].starts_with('-');
    match word {
        "login" if after.starts_with(['(']) => {
            Some(value_after(&after[1..])).filter(|_| after[1..].starts_with(['"', '\'']))
        }
        "login" | "--relogin" => next.filter(is_value),
        "Bearer" => next,
        _ if is_scheme(word) && before.trim_end().to_lowercase().ends_with("authorization:") => {
            next
        }
        "echo" | "printf" => next.filter(|_| {
            ["--password-stdin", "--with-token"].iter().any(|flag| after.contains(flag))
        }),
        "password" if after.starts_with(gap) && !after.trim_start().starts_with(['=', ':']) => next,
        "-a" => next.filter(|_| before.contains("redis-cli")),
        "-u" | "--user" | "--proxy-user" => {
            let pair = next.or_else(|| after.strip_prefix('=').map(value_after))?;
            Some(pair.start + text[pair.clone()].find(':')? + 1..pair.end)
        }
        "-p" => next.filter(|_| needs_password()),
        _ if word.starts_with("-p") && (before.contains("mysql") || before.contains("sshpass")) => {
            Some(at.start + 2..value_at(text, at.start).end)
        }
        _ if !names_a_secret(word) => None,
        _ => {
            let begins_argument =
                matches!(before.trim_end_matches('+').chars().next_back(), None | Some(BREAK));
            // An option's value is all the rest of its argument. A variable's may be the start of a script.
            let flag = before.rsplit(BREAK).nth(1).unwrap_or_default();
            let is_script = !word.contains(char::is_lowercase)
                && (flag.starts_with('-') && flag.ends_with('c')
                    || after.starts_with("='")
                    || after.starts_with("=\""));
            if begins_argument && after.starts_with('=') && !is_script {
                return Some(at.end + 1..at.end + after.find(BREAK).unwrap_or(after.len()));
            }
            let unquoted = after.trim_start_matches(['\\', '"', '\'', ']']).trim_start_matches(' ');
            if unquoted.starts_with(['=', ':']) {
                let value = value_after(unquoted.trim_start_matches([' ', '=', ':']));
                return Some(value).filter(|value| !is_scheme(&text[value.clone()]));
            }
            // `--key VALUE`, and a configuration's `WANDB.API_KEY VALUE`.
            let is_a_name = word.contains(['-', '_', '.']) || !word.contains(char::is_lowercase);
            next.filter(|_| is_a_name && !before.ends_with(['/', '=', '$']))
        }
    }
}

/// The secrets in a URL: a user and password, and the path of a webhook. `start` is just after the
/// `://`.
fn secrets_in_url(text: &str, start: usize) -> impl Iterator<Item = Range<usize>> {
    let rest = text[start..].split([' ', '\t', '\n', '"', '\'', BREAK]).next().unwrap_or_default();
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    // A password may hold `/` and `@`, since people do not escape them.
    let has_password = authority.split('@').next().is_some_and(|user| user.contains(':'));
    let login = if has_password { rest } else { authority }.rfind('@');
    let is_webhook = rest.contains("hook") || path.starts_with("bot") && path.contains(':');
    let path =
        (is_webhook && !path.is_empty()).then(|| start + authority.len() + 1..start + rest.len());
    login.map(|end| start..start + end).into_iter().chain(path)
}

/// The passwords in `USER:PASSWORD@HOST`, with no scheme. An image's `NAME:TAG@sha256:…` has none.
fn bare_passwords(text: &str) -> impl Iterator<Item = Range<usize>> {
    let runs = runs_of(text, |c| !c.is_whitespace() && !"\0='\"".contains(c));
    runs.into_iter().filter_map(|run| {
        let (login, host) = text[run.clone()].rsplit_once('@')?;
        let (user, password) = login.split_once(':')?;
        let is_login =
            !user.contains('/') && !password.starts_with('/') && !host.starts_with("sha256:");
        is_login.then(|| run.start + user.len() + 1..run.start + login.len())
    })
}

/// Keys with no name and no known start: long runs of hexadecimal or of base 64.
fn random_runs(text: &str) -> Vec<Range<usize>> {
    let is_hex_key = |run: &Range<usize>| {
        let (digits, before) = (&text[run.clone()], &text[..run.start]);
        let name = before.trim_end_matches([' ', '=', ':', BREAK]).rsplit([' ', BREAK]).next();
        // A commit looks the same, and is told by its place in a path or by its name.
        digits.len() >= HEX_BYTES_MIN
            && digits.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-')
            && !before.ends_with(['/', '@'])
            && !name.is_some_and(|name| is_harmless(name) && !name.contains('.'))
    };
    let mut runs = runs_of(text, |c| c.is_ascii_alphanumeric());
    runs.retain(|run| is_hex_key(run) || is_random(&text[run.clone()]));
    let is_uuid =
        |run: &Range<usize>| text[run.clone()].split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    let dashed = runs_of(text, |c| c.is_ascii_alphanumeric() || c == '-');
    runs.extend(dashed.into_iter().filter(|run| is_uuid(run) && is_hex_key(run)));
    let encoded = runs_of(text, |c| c.is_ascii_alphanumeric() || "+/-_".contains(c));
    runs.extend(
        encoded
            .into_iter()
            .filter(|run| run.len() >= HEX_BYTES_MIN && is_random(&text[run.clone()])),
    );
    runs
}

/// Whether a run looks random. Random letters and digits step up to a capital, or to or from a
/// digit, at nearly half of their places. Names do far less often.
fn is_random(run: &str) -> bool {
    let bytes = run.as_bytes();
    let share = |is_it: fn(&u8) -> bool| {
        bytes.iter().filter(|byte| is_it(byte)).count() * 100 / bytes.len()
    };
    let is_change = |pair: &&[u8]| {
        pair.iter().all(u8::is_ascii_alphanumeric)
            && (pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
                || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase())
    };
    // An AWS secret key is 40 characters of base 64.
    let is_aws_key =
        bytes.len() == 40 && !run.contains(['-', '_']) && share(u8::is_ascii_uppercase) >= 35;
    bytes.len() >= RANDOM_BYTES_MIN
        && share(u8::is_ascii_uppercase) >= 22
        && share(u8::is_ascii_lowercase) >= 15
        && share(u8::is_ascii_alphanumeric) >= 87
        && (is_aws_key || bytes.windows(2).filter(is_change).count() * 4 >= bytes.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A command as it is masked, with `|` between arguments.
    fn shown(command: &str) -> String {
        mask(&command.replace('|', "\0"), &["from-the-env".into()]).replace(BREAK, "|")
    }

    #[test]
    fn a_secret_is_masked_by_its_name() {
        for (command, expected) in [
            ("--hub_token|two words|--max_tokens|9", "--hub_token|***|--max_tokens|9"),
            (
                "--api-key=a b|+wandb.apiKey=c|--use_auth_token|--lr|3",
                "--api-key=***|+wandb.apiKey=***|--use_auth_token|--lr|3",
            ),
            (
                "HF_TOKEN='a b' python t.py --password x --lr 3",
                "HF_TOKEN='***' python t.py --password *** --lr 3",
            ),
            (
                r#"{"secret": "x", "n": 1}|Authorization: Bearer abc"#,
                r#"{"secret": "***", "n": 1}|Authorization: Bearer ***"#,
            ),
            ("-H|Authorization: Basic bWU6cHc=", "-H|Authorization: Basic ***"),
            (
                "--db-pwd|x|--secret_key_base=y|--opts|WANDB.API_KEY|z|LR|3",
                "--db-pwd|***|--secret_key_base=***|--opts|WANDB.API_KEY|***|LR|3",
            ),
            ("wandb login abc && curl -u me:pw x", "wandb login *** && curl -u me:*** x"),
            ("sh|-c|t.py --password \\\n  x --lr 3", "sh|-c|t.py --password \\\n  *** --lr 3"),
            ("env|DB_PASSWORD=p&s; w|t.py", "env|DB_PASSWORD=***|t.py"),
            ("bash|-lc|HF_TOKEN=x python t.py", "bash|-lc|HF_TOKEN=*** python t.py"),
            (r#"{\"password\": \"x y\"}"#, r#"{\"password\": \"***\"}"#),
            (
                "--wandbkey|x|--dbpass|y|--set|password|z",
                "--wandbkey|***|--dbpass|***|--set|password|***",
            ),
            (
                "os.environ['WANDB_API_KEY'] = 'x'; login('y')",
                "os.environ['WANDB_API_KEY'] = '***'; login('***')",
            ),
            (
                "authorization: token x|wandb login --relogin y",
                "authorization: token ***|wandb login --relogin ***",
            ),
            (
                "echo x && docker login --password-stdin",
                "echo *** && docker login --password-stdin",
            ),
            ("--hf_token_value|x", "--hf_token_value|***"),
            ("docker|login|-u|me|-p|pw", "docker|login|-u|me|-p|***"),
            ("mysql -phunter2 db; from-the-env!", "mysql -p*** db; ***!"),
        ] {
            assert_eq!(shown(command), expected);
        }
    }

    #[test]
    fn a_secret_is_masked_by_its_shape() {
        for (command, expected) in [
            (
                "postgresql://me:a/b@c@db/x|s3://b/k?sig=x&v=1",
                "postgresql://***@db/x|s3://b/k?sig=***&v=1",
            ),
            ("--to|https://hooks.example/services/T0/B0/x", "--to|https://hooks.example/***"),
            ("t.py|hf_abcdefghijklmnopqrstuvwxyz", "t.py|***"),
            ("t.py|0123456789abcdef0123456789abcdef01234567", "t.py|***"),
            ("--x|q7Zr/2LmPd+Vk9TnXa4HsYw1BcE/uGj6NoRf8KiD", "--x|***"),
            ("--x|3f2b8c1e-9d4a-4e6b-8a7c-1b2c3d4e5f60", "--x|***"),
            ("--db=me:pw@db:5432", "--db=me:***@db:5432"),
            ("t.py|ABCDEFGHIJKLmnopqrstuv/WXYZABCDEFGHIJklm", "t.py|***"),
            ("--x=Hq3vT8nWz1KdR5yLp0XaB7mCe", "--x=***"),
        ] {
            assert_eq!(shown(command), expected);
        }
    }

    #[test]
    fn an_ordinary_command_is_left_alone() {
        for command in [
            "python|-u|hf_train_on_everything.py|--tokenizer|gpt2|--secret_file|a.txt|-p|3",
            "--model|HuggingFaceTB/SmolLM2-135M-Instruct|--b|meta-llama/Meta-Llama-3.1-8B-Instruct",
            "--m|Qwen/Qwen2.5-VL-72B-Instruct-GPTQ-Int4|--c|GPT2ForSequenceClassification",
            "--level|token|--prompt|a token on a table, style: basic photo|--sortkey|loss",
            "--image|torch:2.1@sha256:0a1b|--data|fineweb@3:data|git@host:org/repo|a:/b@c",
            "--revision|0123456789abcdef0123456789abcdef01234567|hf://org/repo@main",
            "/cache/snapshots/0123456789abcdef0123456789abcdef01234567/config.json|MASTER=http://n1:29500/x",
        ] {
            assert_eq!(shown(command), command);
        }
    }
}
