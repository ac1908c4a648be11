//! One charge: what it is for, and how well it is known.

use serde::Serialize;

use crate::{Account, Money, Stuff};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Basis {
    #[default]
    Measured,
    Estimated,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    DatasetCapacity,
    DerivedCopies,
    CheckpointCapacity,
    ArtifactCapacity,
    /// The journal, and uploads that no version came of.
    PoolCapacity,
    FastTierPremium,
    ProvisionedThroughput,
    Staff,
    Requests,
    Retrieval,
    Egress,
    EarlyDeletion,
    /// Time that accelerators waited. It is already in the compute bill, so no storage total
    /// includes it.
    IdleAccelerators,
    /// Keeping the data for the next twelve months. Only a run's bill has this.
    Retention,
}

impl Component {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::DatasetCapacity => "dataset_capacity",
            Self::DerivedCopies => "derived_copies",
            Self::CheckpointCapacity => "checkpoint_capacity",
            Self::ArtifactCapacity => "artifact_capacity",
            Self::PoolCapacity => "pool_capacity",
            Self::FastTierPremium => "fast_tier_premium",
            Self::ProvisionedThroughput => "provisioned_throughput",
            Self::Staff => "staff",
            Self::Requests => "requests",
            Self::Retrieval => "retrieval",
            Self::Egress => "egress",
            Self::EarlyDeletion => "early_deletion",
            Self::IdleAccelerators => "idle_accelerators",
            Self::Retention => "retention",
        }
    }

    /// The component for what an account holds. A model is what runs read, unless one has made it.
    pub(crate) fn of(account: &Account) -> Self {
        match account.kind {
            Some(Stuff::Model) if account.run.is_some() => Self::ArtifactCapacity,
            Some(Stuff::Dataset | Stuff::Model) => Self::DatasetCapacity,
            Some(Stuff::Derived) => Self::DerivedCopies,
            Some(Stuff::Checkpoint) => Self::CheckpointCapacity,
            Some(Stuff::Artifact) => Self::ArtifactCapacity,
            None => Self::PoolCapacity,
        }
    }

    pub(crate) fn is_capacity(self) -> bool {
        self <= Self::PoolCapacity
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Charge {
    /// The index of the span, between two edges, that the charge falls in.
    pub(crate) span: usize,
    /// The account whose data the charge is for. `payer` is who pays.
    pub(crate) account: Option<u32>,
    pub(crate) payer: Option<u32>,
    pub(crate) kind: Option<Stuff>,
    pub(crate) tier: Option<u32>,
    pub(crate) component: Component,
    pub(crate) usd: Money,
    /// Byte-milliseconds for capacity, a count for requests, and bytes for retrieval and egress.
    pub(crate) quantity: i128,
    /// For capacity, the bytes held at the end of the span.
    pub(crate) held: i128,
    pub(crate) basis: Basis,
}
