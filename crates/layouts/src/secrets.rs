//! The files that hold keys, and must not reach a pool that a team shares.

const FOLDERS: [&str; 8] =
    [".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", ".secrets", ".kaggle"];
/// Inside `.config`.
const CONFIG_FOLDERS: [&str; 3] = ["gcloud", "gh", "rclone"];
const FILES: [&str; 21] = [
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
    // The Hub's, wherever `HF_HOME` is.
    "token",
    "stored_tokens",
    ".modal.toml",
    ".my.cnf",
    ".dockercfg",
];
const STARTS: [&str; 6] = [".env", ".netrc.", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"];
const EXTENSIONS: [&str; 7] = ["env", "pem", "p12", "pfx", "ppk", "jks", "keytab"];
/// In the name of a file of settings.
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
/// A file of text or settings that is named for one of these alone, or for a service and one of these.
const KINDS: [&str; 8] =
    ["token", "key", "api_key", "apikey", "secret", "secrets", "creds", "password"];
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

/// `idx_to_token.json` and `key.txt` are a vocabulary's, and `key.json` is a service account's.
fn is_named_for_a_key(stem: &str, extension: &str) -> bool {
    let stem = stem.trim_start_matches('.').replace('-', "_");
    let of_service = stem.split_once('_').filter(|(service, _)| SERVICES.contains(service));
    of_service.is_some_and(|(_, kind)| KINDS.contains(&kind))
        || KINDS.contains(&&*stem) && (stem != "key" || extension == "json")
}

/// Whether a path is one by its own name. `parent` is the name of the folder that it is in.
pub fn is_secret(parent: &str, name: &str, is_folder: bool) -> bool {
    // Most names are in lower case already, and an audit asks about millions.
    let lowered = name.contains(char::is_uppercase).then(|| name.to_lowercase());
    let name = lowered.as_deref().unwrap_or(name);
    if is_folder {
        return FOLDERS.contains(&name)
            || name.starts_with(".env")
            || parent == ".config" && CONFIG_FOLDERS.contains(&name);
    }
    let (stem, extension) =
        name.rsplit_once('.').filter(|(stem, _)| !stem.is_empty()).unwrap_or((name, ""));
    // A job may keep its random generator's key in a file.
    let is_seed = ["rng", "random", "seed"].iter().any(|word| stem.contains(word));
    FILES.contains(&name)
        || STARTS.iter().any(|start| name.starts_with(start))
        || EXTENSIONS.contains(&extension)
        || extension == "key" && !is_seed
        || SETTINGS.contains(&extension) && WORDS.iter().any(|word| stem.contains(word))
        || (SETTINGS.contains(&extension) || extension == "txt")
            && is_named_for_a_key(stem, extension)
}

/// Whether a file is one, or lies in a folder that is. The path's parts are joined by `/`.
pub fn is_secret_path(path: &str) -> bool {
    let parts = Vec::from_iter([""].into_iter().chain(path.split('/')));
    let mut pairs = parts.windows(2).rev().enumerate();
    pairs.any(|(above, pair)| is_secret(pair[0], pair[1], above > 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_told_from_a_jobs_own_files() {
        let keys = ".netrc a/.git-credentials .ssh/config .aws/sso/cache/1.json tls/server.key Server.PEM prod.env \
            .env.local hf/token .config/gcloud/x.db gcp-service-account.json credentials id_ed25519 .hf-token .token token.txt \
            hf_token.txt api_key.txt wandb_key.txt secret.yaml secrets.txt sa-key.json key.json creds.json .my.cnf";
        assert_eq!(keys.split(' ').find(|path| !is_secret_path(path)), None);
        let own = "tokenizer.json tokens.txt token/0.bin rng.key credentials_classifier.pt credentials/a.txt \
            env.yaml special_tokens_map.json gh/log.txt idx_to_token.json answer_key.json key.txt";
        assert_eq!(own.split(' ').find(|path| is_secret_path(path)), None);
    }
}
