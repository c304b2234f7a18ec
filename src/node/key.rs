//! What a receive is known by.

use smol_str::SmolStr;

use crate::protocol::{OwnedKey, Step};

/// The name under which a tensor is sent, perhaps within a step. Any string converts to one.
///
/// ```
/// # async fn example(node: railcast::Node) -> railcast::Result<()> {
/// let plain = node.recv(0, "gradients").await?;
/// let scoped = node.recv(0, railcast::Key::from("gradients").in_step(7)).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub(super) OwnedKey);

impl Key {
    /// The same name within `step`. It matches only itself, and ends with its step.
    #[must_use]
    pub fn in_step(self, step: u64) -> Self {
        Self(OwnedKey { step: Some(Step::callers(step)), ..self.0 })
    }

    /// As [`in_step`](Self::in_step), for a step that no caller can name.
    pub(crate) fn in_internal_step(self, step: u64) -> Self {
        Self(OwnedKey { step: Some(Step::internal(step)), ..self.0 })
    }
}

impl From<&str> for Key {
    fn from(name: &str) -> Self {
        Self(OwnedKey { step: None, name: SmolStr::new(name) })
    }
}

impl From<&String> for Key {
    fn from(name: &String) -> Self {
        name.as_str().into()
    }
}

impl From<String> for Key {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}

/// Names one receive, so that it can be retried. [`Node::request_id`](super::Node::request_id)
/// makes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId {
    pub(super) incarnation: u64,
    pub(super) counter: u64,
}
