//! Publishing, and the end of any holding.

use std::sync::Arc;

use smol_str::SmolStr;

use super::{
    Versions,
    directory::disagreement,
    holdings::{Holding, Role, Series, Withdrawal},
};
use crate::{
    Error, Rank, Result, TensorSet, limits,
    protocol::{
        Context, Lease, OpId, is_outsider,
        share::plan::assembly::{Assembly, encode_part},
        wire::versions::{Holder, HoldingId, VersionFrame},
    },
    tensor::shard::{Publication, Store},
};

/// A rank's part of a version, ready to be published.
pub(crate) struct PublishRequest {
    /// In order.
    ranks: Vec<Rank>,
    store: Arc<Store>,
    tensors: TensorSet,
    shards: Vec<u8>,
    is_delta: bool,
}

/// The snapshot that the next delta of a name is found from.
pub(crate) struct Base {
    pub version: u64,
    pub store: Arc<Store>,
}

impl PublishRequest {
    /// `base` is the version that the publication has its changes from.
    pub fn new(
        publication: Publication,
        mut ranks: Vec<Rank>,
        base: Option<u64>,
        is_delta: bool,
    ) -> Result<Self> {
        let Publication { store, tensors, described } = publication;
        let shards = encode_part(&described, base)?;
        ranks.sort_unstable();
        ranks.dedup();
        if let [rank] = ranks[..] {
            // A lone publisher can be told of its mistakes at once.
            let mut assembly = Assembly::default();
            assembly.add(Holder { rank, holding: 0 }, &shards).expect("we encoded it");
            assembly.finish().map_err(Error::Sharding)?;
        }
        Ok(Self { ranks, store: store.into(), tensors, shards, is_delta })
    }
}

impl Versions {
    pub fn base(&self, name: &str) -> Option<Base> {
        let series = self.series.get(name)?;
        Some(Base { version: series.highest?, store: series.base.clone()? })
    }

    pub fn publish(
        &mut self,
        name: SmolStr,
        version: u64,
        request: PublishRequest,
        cx: &mut Context,
    ) -> Result<Lease> {
        let PublishRequest { ranks, store, tensors, shards, is_delta } = request;
        Error::check_limit(self.holdings.len() + 1, limits::EXPOSURES, "versions")?;
        let is_new = !self.series.contains_key(&name);
        Error::check_limit(self.series.len() + usize::from(is_new), limits::EXPOSURES, "names")?;
        ranks.iter().try_for_each(|&rank| cx.links.roster.check(rank))?;
        if !ranks.contains(&cx.me) {
            return Err(Error::Invalid(format!(
                "rank {} is not among the ranks that publish",
                cx.me
            )));
        }
        // Publishers have their own numbers for outsiders, and must agree on which is the lowest.
        for &rank in ranks.iter().filter(|&&rank| is_outsider(rank)) {
            cx.check_reachable(rank)?;
        }
        let order = |&&rank: &&Rank| cx.links.roster.member(rank).order();
        let coordinator = *ranks.iter().min_by_key(order).expect("we are among them");
        cx.check_reachable(coordinator)
            .inspect_err(|_| self.names.announce_loss(&name, coordinator, cx))?;
        let series = self.series.entry(name.clone()).or_default();
        if let Some(highest) = series.highest.filter(|&highest| version <= highest) {
            return Err(Error::Invalid(format!(
                "version {version} of {name:?} is not above {highest}, the last"
            )));
        }
        let mut awaiting = self.awaited.get(&name).into_iter().flatten();
        if let Some((&other, _)) = awaiting.find(|it| *it.0 != coordinator && *it.1 == version) {
            let why = disagreement(&name, version, cx.me, [other, coordinator]);
            self.mail.send(other, VersionFrame::Disagrees { name, version, coordinator }, cx);
            self.settle(cx);
            return Err(Error::Sharding(why));
        }
        series.highest = Some(version);
        series.coordinator = coordinator;
        series.base = is_delta.then(|| store.clone());
        self.answer_coordinators(&name, cx);

        let (id, role) = (self.new_id(cx), Role::Publisher { is_released: false });
        let holding = Holding::new(name.clone(), version, coordinator, store, role);
        let part = (coordinator != cx.me).then(|| (ranks.clone(), shards.clone()));
        self.holdings.insert(id, Holding { is_unsettled: true, part, ..holding });
        self.mail.send_with_tail(
            coordinator,
            VersionFrame::Part { name, version, ranks, holding: id },
            &shards,
            cx,
        );
        self.settle(cx);
        let incarnation = cx.links.roster.get(coordinator).map_or(0, |member| member.incarnation);
        Ok(Lease { holding: id, version, publisher: coordinator, incarnation, tensors })
    }

    pub(super) fn handle_awaits(
        &mut self,
        coordinator: Rank,
        name: SmolStr,
        version: u64,
        cx: &mut Context,
    ) {
        // We could never publish more names than this.
        if self.awaited.len() < limits::EXPOSURES || self.awaited.contains_key(&name) {
            self.awaited.entry(name.clone()).or_default().insert(coordinator, version);
            self.answer_coordinators(&name, cx);
        }
    }

    /// Publishers that disagree on their lowest rank would each wait for ever for the others' parts.
    /// So we tell any other coordinator that waits for us where our last part has gone.
    fn answer_coordinators(&mut self, name: &SmolStr, cx: &mut Context) {
        let Some(&Series { highest: Some(version), coordinator, .. }) = self.series.get(name)
        else {
            return;
        };
        let Some(awaited) = self.awaited.get_mut(name) else { return };
        for (&other, &wanted) in awaited.iter().filter(|(other, _)| **other != coordinator) {
            let frame =
                |coordinator| VersionFrame::Disagrees { name: name.clone(), version, coordinator };
            self.mail.send(other, frame(coordinator), cx);
            if wanted == version {
                // Our own coordinator may take some of the model for all of it.
                self.mail.send(coordinator, frame(other), cx);
            }
        }
        awaited.retain(|_, awaited| *awaited > version);
        if awaited.is_empty() {
            self.awaited.remove(name);
        }
    }

    /// Keeps a holding in its caller's place, until enough later ones of its name have come here too.
    pub fn detach(&mut self, id: HoldingId, cx: &mut Context) {
        let Some(holding) = self.holdings.get(&id).filter(|holding| holding.is_published()) else {
            return self.release(id, cx);
        };
        let name = holding.name.clone();
        self.series.get_mut(&name).expect("names stay").detached.insert(holding.version, id);
        self.prune(&name, cx);
        self.settle(cx);
    }

    /// Withdraws all but the latest few detached versions. If we are ahead of other publishers, it
    /// also spares the last version that they have published and the next that they will.
    fn prune(&mut self, name: &str, cx: &mut Context) {
        let detached = &mut self.series.get_mut(name).expect("names stay").detached;
        detached.retain(|_, id| self.holdings.contains_key(id));
        let is_unsettled = |id: &HoldingId| self.holdings[id].is_unsettled;
        let mut spared =
            Vec::from_iter(detached.values().rev().take(limits::DETACHED_VERSIONS).copied());
        spared.extend(detached.values().copied().rfind(|id| !is_unsettled(id)));
        spared.extend(detached.values().copied().find(is_unsettled));
        for (_, id) in Vec::from_iter(detached.extract_if(.., |_, id| !spared.contains(id))) {
            self.begin_withdrawal(id, None, cx);
        }
    }

    pub(super) fn handle_settled(&mut self, coordinator: Rank, id: HoldingId, cx: &mut Context) {
        if let Some(holding) = self.holdings.get_mut(&id).filter(|it| it.coordinator == coordinator)
            && std::mem::take(&mut holding.is_unsettled)
        {
            let name = holding.name.clone();
            self.names.pass_on(&name, coordinator, cx);
            self.prune(&name, cx);
        }
    }

    /// Tells a coordinator that has been restarted of the parts that its predecessor had from us.
    pub(super) fn republish(&mut self, coordinator: Rank, cx: &mut Context) {
        let ours = self.holdings.iter_mut().filter(|(_, it)| it.coordinator == coordinator);
        let mut ours = Vec::from_iter(ours.filter(|(_, it)| it.withdrawal.is_none()));
        ours.sort_by_key(|(id, _)| **id);
        for (&id, Holding { name, version, role, is_unsettled, part, .. }) in ours {
            let Some((ranks, shards)) = part else { continue };
            *role = Role::Publisher { is_released: false };
            *is_unsettled = true;
            let (name, version, ranks) = (name.clone(), *version, ranks.clone());
            let frame = VersionFrame::Part { name, version, ranks, holding: id };
            self.mail.send_with_tail(coordinator, frame, shards, cx);
        }
    }

    /// Sees to it that no new fetcher is sent here. `op` finishes when no reader needs the holding.
    pub fn withdraw(&mut self, id: HoldingId, op: OpId, cx: &mut Context) {
        self.begin_withdrawal(id, Some(op), cx);
        self.settle(cx);
    }

    fn begin_withdrawal(&mut self, id: HoldingId, op: Option<OpId>, cx: &mut Context) {
        match self.holdings.get_mut(&id) {
            Some(holding) => {
                holding.withdrawal = Some(Withdrawal { op });
                self.mail.send(holding.coordinator, VersionFrame::Leave { holding: id }, cx);
                self.withdrawing.push(id);
            }
            None => op.into_iter().for_each(|op| cx.ops.finish(op, Ok(()))),
        }
    }

    /// Ends a holding, and waits for no reader.
    pub fn release(&mut self, id: HoldingId, cx: &mut Context) {
        self.drop_holding(id, cx);
        self.settle(cx);
    }

    /// The version has gone, and no fetch needs our part any more.
    pub(super) fn handle_release(&mut self, coordinator: Rank, id: HoldingId) {
        let is_ours = |it: &&mut Holding| it.coordinator == coordinator && it.is_published();
        let Some(holding) = self.holdings.get_mut(&id).filter(is_ours) else { return };
        holding.role = Role::Publisher { is_released: true };
        holding.withdrawal.get_or_insert(Withdrawal { op: None });
        self.withdrawing.push(id);
    }

    /// Nobody is left to say when our parts are no longer needed, or that their name exists.
    pub(super) fn lose_coordinator(&mut self, coordinator: Rank, cx: &mut Context) {
        for holding in self
            .holdings
            .values_mut()
            .filter(|it| it.coordinator == coordinator && it.is_published())
        {
            holding.role = Role::Publisher { is_released: true };
            self.names.announce_loss(&holding.name, coordinator, cx);
        }
    }

    pub(super) fn finish_withdrawals(&mut self, cx: &mut Context) {
        for id in std::mem::take(&mut self.withdrawing) {
            if self
                .holdings
                .get(&id)
                .is_some_and(|it| !it.is_ending() || self.server.is_serving(id))
            {
                self.withdrawing.push(id);
            } else {
                self.drop_holding(id, cx);
            }
        }
    }

    pub(super) fn drop_holding(&mut self, id: HoldingId, cx: &mut Context) {
        let Some(Holding { coordinator, withdrawal, .. }) = self.holdings.remove(&id) else {
            return;
        };
        self.server.cut_off(id, &mut self.mail, cx);
        match withdrawal {
            None => self.mail.send(coordinator, VersionFrame::Leave { holding: id }, cx),
            Some(Withdrawal { op: Some(op) }) => cx.ops.finish(op, Ok(())),
            Some(Withdrawal { op: None }) => {}
        }
    }
}
