//! Each collective, from its checked arguments to its result.

use super::{
    ReduceOp,
    agreement::{Call, Elements, agree},
    all_to_all,
    reduce::{Reducer, Stage, Terms},
    segments::Segments,
    session::Session,
};
use crate::{Result, Tensor};

impl Session {
    pub async fn barrier(&mut self) -> Result<()> {
        agree(self, Call::Barrier, None).await.map(drop)
    }

    pub async fn all_reduce(&mut self, tensor: Tensor, op: ReduceOp) -> Result<Tensor> {
        let reducer = Reducer::new(tensor.dtype(), op)?;
        match agree(self, Call::AllReduce(Elements::of(&tensor), op), Some(&tensor)).await? {
            Some(inline) => reduce_into(tensor, inline.tensors().collect(), reducer),
            None => Segments::new(self, tensor.byte_len()).all_reduce(tensor, reducer).await,
        }
    }

    pub async fn all_gather(&mut self, tensor: &Tensor, mut out: Tensor) -> Result<Tensor> {
        let call = Call::AllGather(Elements::of(tensor));
        let Some(inline) = agree(self, call, Some(tensor)).await? else {
            return Segments::new(self, out.byte_len()).all_gather(tensor, out).await;
        };
        out.write_at(0, &Vec::from_iter(inline.tensors()).concat())?;
        Ok(out)
    }

    pub async fn reduce_scatter(
        &mut self,
        tensor: &Tensor,
        out: Tensor,
        op: ReduceOp,
    ) -> Result<Tensor> {
        let reducer = Reducer::new(tensor.dtype(), op)?;
        let call = Call::ReduceScatter(Elements::of(tensor), op);
        let Some(inline) = agree(self, call, Some(tensor)).await? else {
            return Segments::new(self, tensor.byte_len())
                .reduce_scatter(tensor, out, reducer)
                .await;
        };
        let ours = self.me * out.byte_len()..(self.me + 1) * out.byte_len();
        reduce_into(out, inline.tensors().map(|whole| &whole[ours.clone()]).collect(), reducer)
    }

    pub async fn all_to_all(
        &mut self,
        tensors: &[Tensor],
        out: Vec<Option<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        agree(self, Call::AllToAll, None).await?;
        all_to_all::run(self, tensors, out).await
    }
}

fn reduce_into(mut out: Tensor, bytes: Vec<&[u8]>, reducer: Reducer) -> Result<Tensor> {
    let (members, mut total) = (bytes.len(), vec![0; out.byte_len()]);
    reducer.reduce(&Terms { bytes, stage: Stage::Elements }, &mut total, Some(members));
    out.write_at(0, &total)?;
    Ok(out)
}
