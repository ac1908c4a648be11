//! The files that hold keys, and must not reach a pool that a team shares.
//!
//! Most are known by name. A few names are also given to a job's own state, such as `dropout.key` for a
//! random generator's key or `vec.env` for a pickled environment, and those files are judged by content.
//! So are those whose names only hint at a key. No other file is opened, since a dataset has millions.

use std::io;

use serde_json::Value;
use tender_codec::ReadAt;

/// The largest file that is searched for keys. A chain of certificates with its key is far smaller.
const KEY_BYTES_MAX: u64 = 256 << 10;
/// The first bytes of the formats that hold state: pickle, zip, NumPy, HDF5 and gzip.
const STATE_STARTS: [&[u8]; 8] = [
    b"\x80\x02",
    b"\x80\x03",
    b"\x80\x04",
    b"\x80\x05",
    b"PK\x03\x04",
    b"\x93NUMPY",
    b"\x89HDF",
    b"\x1f\x8b\x08",
];
/// The size of a JAX random key: two 32-bit words, which now and then are all printable. Some JAX
/// generators have four.
const JAX_KEY_BYTES: usize = 8;
/// The shortest string taken for a password. The name of a generator, such as `MT19937`, is shorter
/// than any password worth keeping.
const PASSWORD_BYTES_MIN: usize = 8;

const FOLDERS: [&str; 10] =
    [".mc", ".oci", ".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", ".secrets", ".kaggle"];
/// The folders inside `.config` that hold keys.
const CONFIG_FOLDERS: [&str; 4] = ["gcloud", "gh", "git", "rclone"];
const FILES: [&str; 30] = [
    "secrets.py",
    "secrets.sh",
    ".cos.conf",
    ".lakectl.yaml",
    ".ossutilconfig",
    "config.local",
    "credentials.csv",
    "credentials.txt",
    "kubeconfig.yaml",
    "netrc",
    ".netrc",
    "_netrc",
    ".git-credentials",
    ".pypirc",
    ".npmrc",
    ".pgpass",
    ".s3cfg",
    ".boto",
    ".passwd-s3fs",
    ".vault-token",
    ".databrickscfg",
    ".comet.config",
    "clearml.conf",
    "rclone.conf",
    "kubeconfig",
    "kaggle.json",
    "stored_tokens",
    ".modal.toml",
    ".my.cnf",
    ".dockercfg",
];
const STARTS: [&str; 5] = [".netrc.", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"];
const EXTENSIONS: [&str; 6] = ["pem", "p12", "pfx", "ppk", "jks", "keytab"];
/// Words that mark a settings file as secret when they are in its name.
const WORDS: [&str; 7] = [
    "credentials",
    "secrets",
    "client_secret",
    "service-account",
    "service_account",
    "hf_token",
    "api_key",
];
const SETTINGS: [&str; 8] = ["", "json", "yaml", "yml", "toml", "ini", "cfg", "conf"];
/// Kinds of secret. A text or settings file is suspect if named for one alone, or for a service and
/// one.
const KINDS: [&str; 10] = [
    "token",
    "key",
    "api_key",
    "api_keys",
    "credentials",
    "apikey",
    "secret",
    "secrets",
    "creds",
    "password",
];
const SERVICES: [&str; 14] = [
    "hf",
    "huggingface",
    "wandb",
    "github",
    "openai",
    "aws",
    "gcp",
    "sa",
    "db",
    "api",
    "access",
    "auth",
    "secret",
    "private",
];

/// Words that mark a `.key` file as a cipher's key, even if it is nothing but random bytes.
const CIPHER_WORDS: [&str; 12] = [
    "secret", "private", "master", "server", "client", "tls", "ssl", "aes", "crypt", "sign",
    "hmac", "luks",
];

/// Words that mark a `.key` file's random bytes as a random generator's key.
const GENERATOR_WORDS: [&str; 15] = [
    "state", "rng", "random", "seed", "jax", "dropout", "noise", "sampl", "shuffle", "augment",
    "loader", "data", "param", "train", "step",
];
/// Hints of a key. A file is searched if a word of its name begins or ends with one.
const HINTS: [&str; 8] = ["key", "keys", "token", "secret", "cred", "rsa", "ssh", "account"];
/// Text in a file that shows a private key, or the keys that AWS's console gives out.
const MARKS: [&str; 2] = ["PRIVATE KEY-----", "Access key ID,Secret access key"];
/// How the tokens of well-known services begin.
const TOKEN_STARTS: [&str; 27] = [
    "hf_",
    "api_org_",
    "sk-",
    "sk_live_",
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "AKIA",
    "ASIA",
    "AKID",
    "AIza",
    "ya29.",
    "eyJ",
    "xoxb-",
    "xoxp-",
    "xapp-",
    "wandb_v1_",
    "nvapi-",
    "gsk_",
    "r8_",
    "pypi-",
    "dckr_pat_",
    "tskey-",
    "hvs.",
];
const TOKEN_BYTES_MIN: usize = 20;
/// What editors and people add to the name of a copy.
const COPIES: [&str; 5] = [".bak", ".old", ".orig", ".backup", "~"];

/// What a path's name says of whether it holds keys.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Secrecy {
    Public,
    Secret,
    /// Named like a file of variables, which is always text.
    UnlessSerialised,
    /// Named for a key or a token, of any sort.
    UnlessState,
    /// Named for a random generator's key.
    UnlessNumbers,
    /// The name only hints at a key.
    IfMarked,
}

impl Secrecy {
    /// Judges a file or folder by its own name. `parent` is the name of the folder that it is in.
    pub fn of(parent: &str, name: &str, is_folder: bool) -> Self {
        // Most names are in lower case already, and an audit asks about millions.
        let lowered = name.contains(char::is_uppercase).then(|| name.to_lowercase());
        let name = lowered.as_deref().unwrap_or(name);
        if !is_folder {
            return Self::of_file(name);
        }
        let is_secret = FOLDERS.contains(&name)
            || name.starts_with(".env")
            || parent == ".config" && CONFIG_FOLDERS.contains(&name);
        if is_secret { Self::Secret } else { Self::Public }
    }

    /// Judges a path by its name and those of the folders above it. A folder's path ends in `/`.
    pub fn of_path(path: &str) -> Self {
        let parts = Vec::from_iter([""].into_iter().chain(path.split('/')));
        let pairs = parts.windows(2).enumerate();
        let mut each = pairs.map(|(at, pair)| Self::of(pair[0], pair[1], at + 2 < parts.len()));
        each.find(|secrecy| *secrecy != Self::Public).unwrap_or(Self::Public)
    }

    fn of_file(name: &str) -> Self {
        let name = COPIES.iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
        let (stem, extension) =
            name.rsplit_once('.').filter(|(stem, _)| !stem.is_empty()).unwrap_or((name, ""));
        let has = |words: &[&str]| words.iter().any(|word| stem.contains(word));
        let is_settings = SETTINGS.contains(&extension);
        if FILES.contains(&name)
            || STARTS.iter().any(|start| name.starts_with(start))
            || EXTENSIONS.contains(&extension)
            || is_settings && has(&WORDS)
            || extension == "key" && has(&CIPHER_WORDS) && !has(&["rng", "random", "seed"])
        {
            return Self::Secret;
        }
        if extension == "env" || name.starts_with(".env") {
            return Self::UnlessSerialised;
        }
        if extension == "key" {
            return if has(&GENERATOR_WORDS) { Self::UnlessNumbers } else { Self::UnlessState };
        }
        // Google names a service account's key for its project and 12 digits of its id.
        let is_googles = extension == "json"
            && stem.rsplit_once('-').is_some_and(|(_, id)| {
                id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit())
            });
        let is_hinted = || {
            let is_hint = |word: &str| {
                HINTS.iter().any(|hint| word.starts_with(hint) || word.ends_with(hint))
            };
            is_googles || stem.split(['_', '-', '.']).any(is_hint) && !stem.contains("tokeniz")
        };
        let is_text = is_settings || ["txt", "csv", "sh", "py", "p8"].contains(&extension);
        let otherwise = if is_text && is_hinted() { Self::IfMarked } else { Self::Public };
        if !is_settings && extension != "txt" {
            return otherwise;
        }
        // `idx_to_token.json` and `key.txt` are a vocabulary's, and `key.json` may be a service account's.
        let stem = stem.trim_start_matches('.').replace('-', "_");
        match stem.split_once('_') {
            Some((service, kind)) if SERVICES.contains(&service) && KINDS.contains(&kind) => {
                Self::Secret
            }
            _ if !KINDS.contains(&&*stem) || stem == "key" && extension != "json" => otherwise,
            _ if stem == "key" || stem == "token" => Self::UnlessState,
            _ => Self::UnlessSerialised,
        }
    }

    /// Whether the file holds keys. Calls `open` only if the name leaves a doubt. A file that
    /// cannot be read is judged by its name.
    pub fn holds_keys(self, open: impl FnOnce() -> io::Result<Box<dyn ReadAt>>) -> bool {
        let judge = |file: Box<dyn ReadAt>| {
            if file.size() > KEY_BYTES_MAX {
                return Ok(false);
            }
            let bytes = file.read_vec(0, file.size() as usize)?;
            let is_serialised =
                bytes.is_empty() || STATE_STARTS.iter().any(|start| bytes.starts_with(start));
            Ok(match self {
                Self::IfMarked => is_marked(&String::from_utf8_lossy(&bytes)),
                Self::UnlessState => !is_serialised && !is_numbers(&bytes, 2 * JAX_KEY_BYTES),
                Self::UnlessNumbers => !is_serialised && !is_numbers(&bytes, usize::MAX),
                _ => !is_serialised,
            })
        };
        match self {
            Self::Public => false,
            Self::Secret => true,
            _ => open().and_then(judge).unwrap_or(self != Self::IfMarked),
        }
    }
}

/// Whether a word is shaped like a well-known service's token.
pub fn is_token(word: &str) -> bool {
    let is_script = word.rsplit_once('.').is_some_and(|(_, extension)| extension.len() <= 5);
    word.len() >= TOKEN_BYTES_MIN
        && !is_script
        && TOKEN_STARTS.iter().any(|start| word.starts_with(start))
}

fn is_marked(text: &str) -> bool {
    let mut words = text.split(|c: char| !c.is_alphanumeric() && !"_-.".contains(c));
    // A setting such as `hf_model_name_or_path` is several short words, and `ASIA` may begin a long one.
    let is_one_word = |word: &str| word.bytes().all(|byte| byte.is_ascii_uppercase());
    let is_one = |word: &str| {
        is_token(word)
            && !is_one_word(word)
            && word.split(['_', '-', '.']).any(|part| part.len() >= 16)
    };
    MARKS.iter().any(|mark| text.contains(mark)) || words.any(is_one)
}

/// Whether a file is numbers: as JSON, as plain text, or as at most `raw_bytes_max` that are in no format for keys.
fn is_numbers(bytes: &[u8], raw_bytes_max: usize) -> bool {
    if let Ok(value) = serde_json::from_slice(bytes) {
        return !has_long_string(&value);
    }
    let is_text = |text: &&str| !text.contains(|c: char| c.is_control() && !c.is_whitespace());
    match str::from_utf8(bytes).ok().filter(is_text) {
        Some(text) => !text.contains(char::is_alphabetic) || may_be_jax_key(text),
        // PowerShell writes UTF-16.
        None => bytes.len() <= raw_bytes_max && !is_der(bytes) && !bytes.starts_with(b"\xff\xfe"),
    }
}

fn may_be_jax_key(text: &str) -> bool {
    let is_typed = |c: char| c.is_ascii_alphanumeric() || "_- \n".contains(c);
    text.len() == JAX_KEY_BYTES && !text.chars().all(is_typed)
}

fn has_long_string(value: &Value) -> bool {
    match value {
        Value::String(text) => text.len() >= PASSWORD_BYTES_MIN && !text.starts_with("threefry"),
        Value::Array(values) => values.iter().any(has_long_string),
        Value::Object(values) => values.values().any(has_long_string),
        _ => false,
    }
}

/// Whether bytes are DER, the binary form of a private key: one ASN.1 sequence, as long as the
/// file.
fn is_der(bytes: &[u8]) -> bool {
    match bytes {
        [0x30, 0x82, high, low, rest @ ..] => {
            rest.len() == usize::from(*high) << 8 | usize::from(*low)
        }
        [0x30, 0x81, length, rest @ ..] | [0x30, length, rest @ ..] => {
            rest.len() == usize::from(*length)
        }
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds_keys(path: &str, bytes: &[u8]) -> bool {
        Secrecy::of_path(path).holds_keys(|| Ok(Box::new(bytes.to_vec())))
    }

    #[test]
    fn keys_are_told_from_a_jobs_own_files_by_name() {
        let keys = ".netrc a/.git-credentials .ssh/config .aws/sso/cache/1.json tls/server.key Server.PEM prod.env \
            .env.local hf/token .config/gcloud/x.db gcp-service-account.json credentials id_ed25519 .hf-token .token token.txt \
            hf_token.txt api_key.txt wandb_key.txt secret.yaml secrets.txt sa-key.json key.json creds.json .my.cnf example.com.key";
        assert_eq!(keys.split(' ').find(|path| !holds_keys(path, b"a dummy secret")), None);
        let own = "tokenizer.json tokens.txt token/0.bin credentials_classifier.pt credentials/a.txt \
            env.yaml special_tokens_map.json gh/log.txt idx_to_token.json answer_key.json key.txt";
        assert_eq!(own.split(' ').find(|path| holds_keys(path, b"a dummy secret")), None);
    }

    #[test]
    fn state_that_is_named_like_a_key_is_no_key() {
        let vocabulary = "word\n".repeat(60_000);
        let state: [(&str, &[u8]); 14] = [
            ("init.key", &[0x81; 16]),
            ("conversations.json", b"-----BEGIN PRIVATE KEY-----"),
            ("keys.json", br#"["hf_model_name_or_path"]"#),
            ("dropout.key", b"\0\0\0\0\x2a\0\0\0"),
            ("dropout.key", b"x$7(Qa!~"),
            ("client_rng.key", b"\xc3\x01\x99\x17\xee\x05\x80\x40\x11"),
            ("sampler.key", b"[  0 42]\n"),
            ("data.key", b"\x93NUMPY\x01\0"),
            ("key.json", b"[0, 42]"),
            ("key.json", br#"{"impl": "threefry2x32", "bit_generator": "PCG64", "data": [1, 2]}"#),
            ("token", b"81920\n"),
            ("token.txt", vocabulary.as_bytes()),
            ("vec.env", b"\x80\x04\x95"),
            ("secret.txt", b""),
        ];
        assert_eq!(state.iter().find(|(path, bytes)| holds_keys(path, bytes)), None);
    }

    #[test]
    fn a_key_in_any_form_is_one() {
        let der = [&b"\x30\x82\x01\x02"[..], &[7; 258]].concat();
        let keys: [(&str, &[u8]); 15] = [
            ("munge.key", &[0x81; 1024]),
            ("deploy_key", b"-----BEGIN DUMMY PRIVATE KEY-----\n"),
            ("my-project-4f3a9c1b2d7e.json", br#"{"private_key": "-----BEGIN PRIVATE KEY-----"}"#),
            ("me_accessKeys.csv", b"Access key ID,Secret access key\n"),
            ("hf_write_token.txt", b"hf_dummydummydummydummy\n"),
            ("server.pem.bak", b"x"),
            ("node.key", b"-----BEGIN DUMMY KEY-----\nAAAA\n"),
            ("node.key", &der),
            ("node.key", b"\x30\x03\x02\x01\x00"),
            ("aes256.key", b"\xc3\x01\x99\x17\xee\x05\x80\x40\x11"),
            ("key.json", br#"{"type": "service_account", "private_key": "dummy dummy"}"#),
            ("token", b"hf_dummy"),
            ("token.txt", b"\xff\xfeh\0f\0_\0"),
            ("prod.env", b"PASS=caf\xe9"),
            ("password.txt", b"123456"),
        ];
        assert_eq!(keys.iter().find(|(path, bytes)| !holds_keys(path, bytes)), None);
        assert!(Secrecy::of_path("node.key").holds_keys(|| Err(io::ErrorKind::Other.into())));
    }
}
