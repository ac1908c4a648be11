//! Saying why a login failed. Each provider's library buries the reason somewhere else.

use std::error::Error;

use serde_json::Value;

use crate::web::innermost;

/// The token service's own words, if an error quotes them, and otherwise its innermost cause.
pub(super) fn reason_of(error: &dyn Error) -> String {
    let causes = std::iter::successors(Some(error), |&cause| cause.source());
    causes
        .filter_map(|cause| reason_in(&cause.to_string()))
        .last()
        .unwrap_or_else(|| innermost(error))
}

/// The reason for a failure, from a JSON reply that the text quotes, or from the fields that AWS's
/// library prints.
pub(super) fn reason_in(text: &str) -> Option<String> {
    let mut quoted =
        serde_json::Deserializer::from_str(&text[text.find('{')?..]).into_iter::<Value>();
    let reason = match quoted.next()? {
        Ok(json) => {
            let places = ["/error_description", "/error/message", "/message", "/error"];
            places.iter().find_map(|place| json.pointer(place)?.as_str())?.to_owned()
        }
        Err(_) => {
            let field = |name| Some(text.split_once(&format!("{name}: \""))?.1.split_once('"')?.0);
            format!("{} ({})", field("message")?, field("code")?)
        }
    };
    Some(format!("{:.300}", reason.trim_end_matches('.')))
}

/// What is wrong with the file that should hold a token, if anything is.
pub(super) fn fault_of_token_file(path: &str) -> Option<String> {
    std::fs::File::open(path)
        .err()
        .map(|error| format!("the token file {path} cannot be read: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reason_is_found_in_each_providers_form() {
        for (text, reason) in [
            (
                r#"failed, body=<{"error": "invalid_grant", "error_description": "Revoked."}>"#,
                Some("Revoked"),
            ),
            (r#"403: {"error": {"code": 403, "message": "No role"}}"#, Some("No role")),
            (
                r#"Error { code: "AccessDenied", message: "Not you", aws_request_id: "1" }"#,
                Some("Not you (AccessDenied)"),
            ),
            (r#"{"access_token": "secret"}"#, None),
            ("connection refused", None),
        ] {
            assert_eq!(reason_in(text).as_deref(), reason);
        }
    }
}
