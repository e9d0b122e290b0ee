//! What each version of Open MPI does about the mapping, ranking and binding that the user left open.

use rankrun_protocol::Dialect;
use rankrun_protocol::binding::{BindTo, IdSet, Level, LogicalCpus, Mapping, Numbering, WhenFull};

use super::policy::{Bind, MapBy, Policy, RankBy};

impl Policy {
    /// The objects that ranks are mapped to on a host.
    pub fn map_level(&self, dialect: Dialect, ranks: u32) -> Level {
        let is_wide = self.cpus_per_rank.is_some_and(|cpus| cpus > 1);
        match (self.map_by, dialect, &self.bind_to) {
            (Some(MapBy::Object(level)), ..) if is_wide && level >= self.cpu() => Level::Machine,
            (Some(MapBy::Object(level) | MapBy::PerObject(_, level)), ..) => level,
            (Some(_), ..) => Level::Machine,
            (None, Dialect::OpenMpi4, _) if ranks > 2 || is_wide => Level::Numa,
            (None, Dialect::OpenMpi4, _) => self.cpu(),
            (None, ..) if is_wide => Level::Machine,
            (None, _, Some(Bind::Object(level))) => *level,
            (None, ..) => self.cpu(),
        }
    }

    pub fn ranking(&self, dialect: Dialect) -> RankBy {
        self.rank_by.unwrap_or(match self.map_by {
            Some(MapBy::Node) => RankBy::Node,
            _ if dialect == Dialect::OpenMpi4 => RankBy::Slot,
            _ if self.spans => RankBy::Span(None),
            _ => RankBy::Fill(None),
        })
    }

    /// The binding of a job of this many ranks.
    pub fn binding(&self, dialect: Dialect, ranks: u32, is_oversubscribed: bool) -> BindTo {
        if let Some(cpus) = &self.cpu_set {
            let entry = |indices| vec![LogicalCpus { socket: None, level: self.cpu(), indices: Some(indices) }];
            let one_each = || cpus.iter().map(|cpu| entry(IdSet::one(cpu))).collect();
            return BindTo::Listed(if self.ordered { one_each() } else { vec![entry(cpus.clone())] });
        }
        let map_by = self.map_level(dialect, ranks);
        let (bind_to, is_default) = match &self.bind_to {
            Some(Bind::None) => return BindTo::None,
            Some(Bind::Hydra(bind_to)) => return bind_to.clone(),
            Some(Bind::Object(level @ (Level::Core | Level::Thread))) => (*level, false),
            _ if self.cpus_per_rank.is_some() => (self.cpu(), false),
            Some(Bind::Object(level)) => (*level, false),
            // Version 5 drops its default binding as soon as oversubscription is allowed.
            None if dialect == Dialect::OpenMpi5 && self.may_oversubscribe == Some(true) => return BindTo::None,
            None => match self.default_level(dialect, ranks) {
                Some(level) if !is_oversubscribed => (level, true),
                _ => return BindTo::None,
            },
        };
        BindTo::Mapped(Mapping {
            map_by,
            per_object: if let Some(MapBy::PerObject(each, _)) = self.map_by { each } else { 1 },
            bind_to,
            width: self.cpus_per_rank.unwrap_or(1),
            cpu: match self.cpus_per_rank {
                Some(_) => bind_to,
                None if map_by == Level::Thread || bind_to == Level::Thread => Level::Thread,
                None => self.cpu(),
            },
            packs: dialect != Dialect::OpenMpi4,
            numbering: match self.ranking(dialect) {
                RankBy::Slot | RankBy::Node => Numbering::AsMapped,
                RankBy::Fill(level) => Numbering::Fill(level.unwrap_or(map_by)),
                RankBy::Span(level) => Numbering::RoundRobin(level.unwrap_or(map_by)),
                RankBy::Object(level) => Numbering::RoundRobin(level),
            },
            when_full: match (self.overloads, is_default) {
                (true, _) => WhenFull::Overload,
                (false, true) => WhenFull::LeaveUnbound,
                (false, false) => WhenFull::Refuse,
            },
        })
    }

    /// What ranks are bound to when no option says. Under the other dialects, only a mapping to objects binds.
    fn default_level(&self, dialect: Dialect, ranks: u32) -> Option<Level> {
        match (self.map_by, dialect) {
            (Some(MapBy::Object(level)), _) => Some(level),
            (Some(MapBy::PerObject(_, level)), _) if level != Level::Machine && dialect != Dialect::OpenMpi4 => {
                Some(level)
            }
            (_, Dialect::Hydra | Dialect::Intel) | (Some(MapBy::Sequence), Dialect::OpenMpi4) => None,
            (None | Some(MapBy::Sequence), Dialect::OpenMpi5) => Some(self.cpu()),
            _ if ranks <= 2 => Some(self.cpu()),
            _ => Some(Level::Numa),
        }
    }
}
