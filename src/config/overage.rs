//! Rejects a policy's `overage` where the policy's other fields leave it no meaning.

use super::json::Object;
use crate::config::Action;
use crate::{Algorithm, Policy};

pub fn reject_if_unfit(fields: &Object, policy: &Policy) {
    let (Some(node), Some(rule)) = (fields.get("overage"), policy.rule()) else { return };
    if rule.algorithm != Algorithm::FixedWindow {
        node.reject(
            "works only with \"fixed_window\", and so without a burst, because it is counted for each period",
        );
    } else if !policy.counts_accounts() {
        node.reject(
            "can never take effect, because only accounts get it; the policy needs the key \"account\", \
             or a tier and the key \"api_key\"",
        );
    } else if policy.action == Action::Tag {
        node.reject(
            "can never take effect, because the action \"tag\" admits all that is past the limit",
        );
    }
}
