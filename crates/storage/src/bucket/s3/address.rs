//! Whether a bucket is named in a request's host or in its path.

use super::express;
use crate::location::Endpoint;

/// Domains that prefer the bucket in the host, as Amazon does, or refuse it in the path.
const VIRTUAL_DOMAINS: [&str; 6] = [
    "amazonaws.com",
    "amazonaws.com.cn",
    "cwobject.com",
    "cwlota.com",
    "myqcloud.com",
    "aliyuncs.com",
];

pub(super) struct Address<'a> {
    pub(super) bucket: &'a str,
    /// The server's address. `None` for Amazon's own.
    pub(super) endpoint: Option<&'a Endpoint>,
    pub(super) region: &'a str,
    /// `virtual` or `path`, if the user has said.
    pub(super) style: Option<&'a str>,
}

impl Address<'_> {
    /// The bucket's URL. As in the AWS command and boto3, any other server gets the bucket in the
    /// path, since it may have no DNS name or certificate for each bucket.
    pub(super) fn url(&self) -> Result<String, &'static str> {
        let (bucket, zone) = (self.bucket, express::zone_of(self.bucket));
        let amazons = self.amazons_endpoint(zone).ok_or("the region's name is not valid")?;
        let endpoint = self.endpoint.unwrap_or(&amazons);
        let in_path = format!("{}/{bucket}", endpoint.as_str());
        let Some(domain) = endpoint.domain() else { return Ok(in_path) };
        let is_in_host = match self.style {
            _ if zone.is_some() => true,
            Some("virtual") => is_host_name(bucket),
            Some("path") => false,
            // A wildcard certificate does not cover a name with dots.
            _ => is_host_name(bucket) && !bucket.contains('.') && prefers_host(domain),
        };
        Ok(if is_in_host {
            endpoint.as_str().replacen("://", &format!("://{bucket}."), 1)
        } else {
            in_path
        })
    }

    fn amazons_endpoint(&self, zone: Option<&str>) -> Option<Endpoint> {
        let region = if self.endpoint.is_some() { super::DEFAULT_REGION } else { self.region };
        let service = zone.map_or("s3".into(), |zone| format!("s3express-{zone}"));
        let country = if region.starts_with("cn-") { ".cn" } else { "" };
        let endpoint = format!("https://{service}.{region}.amazonaws.com{country}");
        Endpoint::parse(&endpoint).ok().filter(|_| is_host_name(region))
    }
}

fn is_host_name(name: &str) -> bool {
    name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
}

fn prefers_host(domain: &str) -> bool {
    // A load balancer or an instance in front of someone's own server also has a name of Amazon's.
    let is_amazons_s3 = domain.split('.').any(|label| label == "s3" || label.starts_with("s3-"))
        && !domain.contains(".elb.");
    VIRTUAL_DOMAINS.iter().any(|known| {
        let is_under = domain == *known || domain.ends_with(&format!(".{known}"));
        is_under && (is_amazons_s3 || !known.starts_with("amazonaws"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(bucket: &str, endpoint: &str, region: &str, style: &str) -> String {
        let endpoint = Endpoint::parse(endpoint).ok();
        let address = Address { bucket, endpoint: endpoint.as_ref(), region, style: Some(style) };
        address.url().unwrap_or_else(Into::into)
    }

    #[test]
    fn amazon_has_the_bucket_in_the_host_where_a_host_can_have_its_name() {
        assert_eq!(url("team", "", "eu-west-1", ""), "https://team.s3.eu-west-1.amazonaws.com");
        assert_eq!(
            url("team", "", "cn-north-1", ""),
            "https://team.s3.cn-north-1.amazonaws.com.cn"
        );
        assert_eq!(url("a.b", "", "eu-west-1", ""), "https://s3.eu-west-1.amazonaws.com/a.b");
        assert_eq!(url("Old_1", "", "us-east-1", ""), "https://s3.us-east-1.amazonaws.com/Old_1");
        assert_eq!(url("team", "", "us-east-1", "path"), "https://s3.us-east-1.amazonaws.com/team");
        assert_eq!(
            url("t--usw2-az1--x-s3", "", "us-west-2", "path"),
            "https://t--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com"
        );
        assert!(url("team", "", "elsewhere.example/", "").contains("not valid"));
    }

    #[test]
    fn another_server_has_it_in_the_path_unless_it_is_known_or_said_to_refuse_that() {
        assert_eq!(url("team", "https://minio.example", "r", ""), "https://minio.example/team");
        assert_eq!(
            url("team", "https://minio.example:9", "r", "virtual"),
            "https://team.minio.example:9"
        );
        assert_eq!(url("team", "http://10.0.0.1:9", "r", "virtual"), "http://10.0.0.1:9/team");
        assert_eq!(url("team", "http://cwlota.com", "US-EAST-04A", ""), "http://team.cwlota.com");
        assert_eq!(url("team", "https://notcwobject.com", "r", ""), "https://notcwobject.com/team");
        let balancer = "https://s3-1.us-east-1.elb.amazonaws.com";
        assert_eq!(url("team", balancer, "r", ""), format!("{balancer}/team"));
    }
}
