//! The requests that `object_store` does not make, signed with its credentials and retried as its own are.

use backon::Retryable;
use bytes::Bytes;
use http::{Request, Response};
use object_store::azure::{AzureAuthorizer, AzureCredential, MicrosoftAzure};
use object_store::client::{HttpClient, HttpError};
use object_store::gcp::GoogleCloudStorage;
use object_store::path::Path;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::transport::may_pass;
use crate::patience;

/// The characters to escape in a signed path: all but letters, digits and `/-._~`.
const ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) struct Signed {
    pub(super) signer: Signer,
    pub(super) http: HttpClient,
    pub(super) bucket_url: String,
    pub(super) is_anonymous: bool,
}

pub(super) enum Signer {
    /// S3, whose HTTP client signs requests itself.
    S3,
    Google {
        store: GoogleCloudStorage,
    },
    Azure {
        store: MicrosoftAzure,
        account: String,
    },
}

impl Signed {
    pub(super) fn url_of(&self, path: impl AsRef<str>) -> String {
        format!("{}/{}", self.bucket_url, utf8_percent_encode(path.as_ref(), ESCAPED))
    }

    /// An object's URL, with the token that lets Azure read it as the source of a copy.
    pub(super) async fn source_url_of(&self, path: &Path) -> object_store::Result<String> {
        let mut url = url::Url::parse(&self.url_of(path)).map_err(failed)?;
        if let Signer::Azure { store, .. } = &self.signer
            && let AzureCredential::SASToken(pairs) = &*store.credentials().get_credential().await?
        {
            url.query_pairs_mut().extend_pairs(pairs);
        }
        Ok(url.into())
    }

    /// Sends a signed request. Any answer of the server's is returned, once retrying has had its
    /// chance.
    pub(super) async fn send(
        &self,
        request: http::Result<Request<Bytes>>,
    ) -> object_store::Result<Response<Bytes>> {
        let request = request.map_err(failed)?;
        // An outcome that another try may better is the `Err`.
        let once = || async {
            match self.send_once(&request).await {
                Ok(reply) if reply.as_ref().map_or(true, may_pass) => Err(reply),
                settled => Ok(settled),
            }
        };
        once.retry(patience::backoff()).await.unwrap_or_else(Ok)?.map_err(failed)
    }

    /// Sends a request once. The inner error may be transient.
    async fn send_once(
        &self,
        request: &Request<Bytes>,
    ) -> object_store::Result<Result<Response<Bytes>, HttpError>> {
        let mut request = request.clone().map(Into::into);
        match &self.signer {
            Signer::S3 => {}
            _ if self.is_anonymous => {}
            Signer::Google { store } => {
                let bearer =
                    format!("Bearer {}", store.credentials().get_credential().await?.bearer);
                request.headers_mut().insert("authorization", bearer.parse().map_err(failed)?);
            }
            Signer::Azure { store, account } => {
                let credential = store.credentials().get_credential().await?;
                AzureAuthorizer::new(&credential, account).try_authorize(&mut request)?;
            }
        }
        Ok(async {
            let (head, body) = self.http.execute(request).await?.into_parts();
            Ok(Response::from_parts(head, body.bytes().await?))
        }
        .await)
    }
}

/// An answer that is not the one hoped for, in the words that `explain` reads.
pub(super) fn refusal(reply: &Response<Bytes>) -> object_store::Error {
    failed(format!("status code: {}: {}", reply.status(), String::from_utf8_lossy(reply.body())))
}

pub(super) fn failed(
    error: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> object_store::Error {
    object_store::Error::Generic { store: "bucket", source: error.into() }
}
