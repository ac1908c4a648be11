//! Counting parameters from safetensors headers.

use std::collections::BTreeMap;

use serde::Deserialize;
use tender_policy::Invalid;

use super::experts::{self, Weight};
use super::{ModelSize, fields};

#[derive(Deserialize)]
struct Tensor {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

impl ModelSize {
    /// Counts a model from the JSON at the start of each of its files. Its `config.json`, of any
    /// family, says how many experts work on a token.
    pub fn of_headers(headers: &[Vec<u8>], config: Option<&str>) -> Result<Self, Invalid> {
        let damaged = |error: serde_json::Error| Invalid(format!("its header is damaged: {error}"));
        let (mut weights, mut by_type) = (Vec::new(), BTreeMap::<String, u64>::new());
        for header in headers {
            let entries: BTreeMap<String, serde_json::Value> =
                serde_json::from_slice(header).map_err(damaged)?;
            for (name, entry) in entries.into_iter().filter(|(name, _)| name != "__metadata__") {
                let Tensor { dtype, shape, data_offsets: [start, end] } =
                    serde_json::from_value(entry).map_err(damaged)?;
                // Tensors of these types are positions and masks.
                if !["I64", "BOOL"].contains(&dtype.as_str()) {
                    weights.push(Weight { name: name.to_lowercase(), shape });
                }
                let bytes = by_type.entry(dtype).or_default();
                *bytes = bytes.saturating_add(end.saturating_sub(start));
            }
        }
        let parameters = weights.iter().map(Weight::parameters).fold(0, u64::saturating_add);
        let commonest = by_type.iter().max_by_key(|(_, bytes)| **bytes).filter(|_| parameters > 0);
        let precision = match commonest.ok_or(Invalid("it holds no weights".into()))?.0.as_str() {
            "F32" | "F64" => "fp32",
            "BF16" => "bf16",
            "F16" => "fp16",
            "I8" => "int8",
            name if name.starts_with("F8") => "fp8",
            name => {
                return Err(Invalid(format!(
                    "its weights are packed as {name}, which hides their count; give its config.json, or a count such as 7B"
                )));
            }
        };
        let bytes = Some(by_type.into_values().fold(0, u64::saturating_add));
        let config = config.and_then(|text| fields::parse(text).ok());
        let active_parameters = experts::active(parameters, &weights, config.as_ref());
        Ok(Self {
            parameters,
            active_parameters,
            precision: Some(precision),
            bytes,
            ..Self::default()
        })
    }
}
