//! Receives, which can be undone until their caller has the result.

use pyo3::prelude::*;
use railcast::{Key, Node, Rank, RequestId, Result, Tensor, foreign};

use crate::{
    memory::Received,
    message,
    operation::{Operation, Undo},
    view::{SMALL_MESSAGE, View},
};

pub struct Receive {
    pub node: Node,
    pub peer: Rank,
    pub key: Key,
    pub id: Option<RequestId>,
}

#[derive(IntoPyObject)]
enum Message {
    Array(Received),
    Tree(Vec<(String, Received)>),
}

impl Message {
    fn of(tensor: &Tensor) -> Self {
        match message::unpack(tensor) {
            Some(arrays) => Self::Tree(Received::all(arrays)),
            None => Self::Array(Received::new(tensor.clone())),
        }
    }
}

/// Its result is the sender, and what that has sent.
pub fn from_any(node: &Node, peers: Vec<Rank>, key: Key) -> Operation {
    let (node, receive) = (node.clone(), node.recv_any(peers, key.clone()));
    let subject = receive.subject().clone();
    let operation = Operation::undoable(async move {
        match receive.await {
            Ok((peer, tensor)) => {
                let message = Message::of(&tensor);
                let undo = Receive { node, peer, key, id: None }.undo(|_| Ok(tensor));
                (Ok((peer, message)), Some(undo))
            }
            Err(error) => (Err(error), None),
        }
    });
    operation.about(subject)
}

impl Receive {
    pub fn start(self) -> Operation {
        let receive = match self.id {
            Some(id) => self.node.recv_as(id, self.peer, &self.key),
            None => self.node.recv(self.peer, &self.key),
        };
        let subject = receive.subject().clone();
        let operation = Operation::undoable(async {
            match receive.await {
                Ok(tensor) => (Ok(Message::of(&tensor)), Some(self.undo(|_| Ok(tensor)))),
                Err(error) => (Err(error), None),
            }
        });
        operation.about(subject)
    }

    pub fn start_into(self, py: Python<'_>, array: View) -> Result<Operation> {
        let (sink, tensor) = array.sink()?;
        let is_small = tensor.byte_len() <= SMALL_MESSAGE;
        let start = || match self.id {
            Some(id) => self.node.recv_into_as(id, self.peer, &self.key, tensor),
            None => self.node.recv_into(self.peer, &self.key, tensor),
        };
        // A tensor that an earlier receive gave up may be copied at once.
        let receive = if is_small { start() } else { py.detach(start) };
        let subject = receive.subject().clone();
        // If these are dropped the operation goes first: memory that this frees need not be copied.
        let lent = (receive, sink);
        let operation = Operation::undoable(async {
            let mut lent = lent;
            let filled = (&mut lent.0).await.map_err(Into::into);
            let tag = foreign::sent_tag(&lent.0);
            match filled.and_then(|filled| lent.1.settle(filled)) {
                Ok(array) => {
                    (Ok(()), Some(self.undo(move |py| Ok(array.source(py)?.with_tag(tag)))))
                }
                Err(error) => (Err(error), None),
            }
        });
        Ok(operation.about(subject))
    }

    fn undo(self, received: impl FnOnce(Python<'_>) -> Result<Tensor> + Send + 'static) -> Undo {
        Box::new(move |py| {
            let tensor = received(py)?;
            py.detach(|| foreign::put_back(&self.node, self.peer, &self.key, self.id, &tensor))
        })
    }
}
