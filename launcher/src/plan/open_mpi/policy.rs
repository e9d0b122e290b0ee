//! What Open MPI's mapping, ranking and binding options ask for, before any host is known.

use std::path::PathBuf;

use rankrun_protocol::Dialect;
use rankrun_protocol::binding::{BindTo, IdSet, Level, Objects, ids};

use crate::options::given::{Given, count};
use crate::options::table::Key;
use crate::options::{Error, Request};
use crate::plan::MAX_RANKS_PER_NODE;
use crate::plan::hydra::HostMapping;

/// Options that only Open MPI's way of placing ranks can follow.
const OWN_OPTIONS: [Key; 7] =
    [Key::RanksPerNode, Key::RanksPerSocket, Key::Pattern, Key::RankBy, Key::RankFile, Key::CpusPerRank, Key::CpuSet];

#[derive(Debug, Default)]
pub struct Policy {
    pub map_by: Option<MapBy>,
    pub rank_by: Option<RankBy>,
    pub bind_to: Option<Bind>,
    /// `PE=N`.
    pub cpus_per_rank: Option<u32>,
    pub cpu_set: Option<IdSet>,
    /// Each rank gets the next CPU of `cpu_set`, and not all of it.
    pub ordered: bool,
    pub uses_threads: bool,
    /// The objects of all hosts are filled evenly.
    pub spans: bool,
    pub overloads: bool,
    pub skips_launch_node: bool,
    /// `None` if the user has said nothing about more ranks than slots.
    pub may_oversubscribe: Option<bool>,
    /// The file of `seq` or `rankfile`.
    pub file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MapBy {
    Slot,
    Node,
    Object(Level),
    /// `ppr:N:OBJECT`.
    PerObject(u32, Level),
    /// One rank for each line of the host file.
    Sequence,
    RankFile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankBy {
    Slot,
    Node,
    /// Without a level, these two go by the objects that ranks are mapped to.
    Fill(Option<Level>),
    Span(Option<Level>),
    Object(Level),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Bind {
    None,
    Object(Level),
    /// A value that only Hydra has, such as `core:2` or `gpu`.
    Hydra(BindTo),
}

impl Policy {
    /// `None` if Hydra's way of placing ranks does all that was asked.
    pub fn read(request: &Request) -> Result<Option<Self>, Error> {
        if !is_needed(request)? {
            return Ok(None);
        }
        let options = &request.options;
        let per_rank = count(MAX_RANKS_PER_NODE);
        let mut policy = Self {
            rank_by: options.parse(Key::RankBy, rank_by)?,
            cpus_per_rank: options.parse(Key::CpusPerRank, &per_rank)?,
            cpu_set: options.parse(Key::CpuSet, cpu_set)?,
            uses_threads: options.flag(Key::ThreadsAsCpus)?,
            may_oversubscribe: options.switch(Key::Oversubscribe)?,
            ..Self::default()
        };
        let map_by = options.get(Key::MapBy);
        if let Some(given) = map_by {
            given.parse(|text| policy.read_map_by(text))?;
        }
        // A site or a CI job allows oversubscription once, whatever each command line maps by.
        if options.contenders(Key::MapBy).any(|given| given.value().eq_ignore_ascii_case(":oversubscribe")) {
            policy.may_oversubscribe.get_or_insert(true);
        }
        if let Some(given) = options.get(Key::BindTo) {
            given.parse(|text| policy.read_bind_to(text))?;
        }
        let beats_map_by = |given: &&Given| map_by.is_none_or(|map_by| given.layer <= map_by.layer);
        let beating = |key| options.get(key).filter(beats_map_by);
        if let Some(given) = beating(Key::RankFile) {
            (policy.map_by, policy.file) = (Some(MapBy::RankFile), Some(given.value().into()));
        } else if let Some(given) = beating(Key::Pattern) {
            given.parse(|text| policy.read_map_by(&format!("ppr:{text}")))?;
        } else if let Some(given) = beating(Key::RanksPerSocket) {
            policy.map_by = Some(MapBy::PerObject(given.parse(&per_rank)?, Level::Socket));
        } else if let Some(given) = beating(Key::RanksPerNode) {
            policy.map_by = Some(MapBy::PerObject(given.parse(&per_rank)?, Level::Machine));
        }
        if request.dialect() == Dialect::OpenMpi4 && policy.bind_to == Some(Bind::Object(Level::Thread)) {
            policy.uses_threads = true;
        }
        Ok(Some(policy))
    }

    /// What counts as one CPU, and as one slot.
    pub fn cpu(&self) -> Level {
        if self.uses_threads { Level::Thread } else { Level::Core }
    }

    fn read_map_by(&mut self, text: &str) -> Result<(), String> {
        let per_rank = count(MAX_RANKS_PER_NODE);
        // Open MPI 4 also separates qualifiers with commas, which a list of CPUs has too.
        let has_list = text.to_ascii_lowercase().contains("pe-list");
        let mut words = text.split(|letter| letter == ':' || letter == ',' && !has_list).peekable();
        let first = words.next_if(|word| !word.contains('=')).unwrap_or_default().to_ascii_lowercase();
        self.map_by = match first.as_str() {
            "" => None,
            "slot" => Some(MapBy::Slot),
            "node" => Some(MapBy::Node),
            "seq" => Some(MapBy::Sequence),
            "rankfile" => Some(MapBy::RankFile),
            "dist" => return Err("this is not supported; -bind-to ib0 binds ranks near a device".into()),
            "ppr" => {
                let each = per_rank(words.next().unwrap_or_default())?;
                Some(MapBy::PerObject(each, level(words.next().unwrap_or_default())?))
            }
            name => Some(MapBy::Object(level(name)?)),
        };
        for word in words {
            let (name, value) = word.split_once('=').unwrap_or((word, ""));
            match name.to_ascii_lowercase().as_str() {
                "pe" => self.cpus_per_rank = Some(per_rank(value)?),
                "pe-list" => self.cpu_set = Some(cpu_set(value)?),
                "file" => self.file = Some(value.into()),
                "span" => self.spans = true,
                "ordered" => self.ordered = true,
                "nolocal" => self.skips_launch_node = true,
                "hwtcpus" => self.uses_threads = true,
                "corecpus" => self.uses_threads = false,
                "" | "inherit" | "noinherit" => {}
                name if abbreviates(name, "oversubscribe") => self.may_oversubscribe = Some(true),
                name if abbreviates(name, "nooversubscribe") => self.may_oversubscribe = Some(false),
                _ => {
                    let known = "PE=N, SPAN, OVERSUBSCRIBE, NOOVERSUBSCRIBE, NOLOCAL, HWTCPUS, FILE=PATH and ORDERED";
                    return Err(format!("unknown qualifier '{word}'; there are {known}"));
                }
            }
        }
        if self.map_by == Some(MapBy::RankFile) && self.file.is_none() {
            return Err("a file is needed, as in rankfile:file=PATH".into());
        }
        Ok(())
    }

    fn read_bind_to(&mut self, text: &str) -> Result<(), String> {
        let lowercase = text.to_ascii_lowercase();
        let mut words = lowercase.split([':', ',']);
        let mut bind_to = match words.next().unwrap_or_default() {
            "" | "cpu-list" | "cpulist" => Ok(None),
            "none" => Ok(Some(Bind::None)),
            name => level(name).map(|level| Some(Bind::Object(level))),
        };
        for word in words {
            match word {
                "ordered" => self.ordered = true,
                "no-overload" | "if-supported" => {}
                _ if abbreviates(word, "overload-allowed") => self.overloads = true,
                _ => bind_to = Err(format!("unknown qualifier '{word}'; there are overload-allowed and if-supported")),
            }
        }
        self.bind_to = match bind_to {
            Ok(bind_to) => bind_to,
            Err(problem) => Some(Bind::Hydra(text.parse().map_err(|_| problem)?)),
        };
        Ok(())
    }
}

fn is_needed(request: &Request) -> Result<bool, Error> {
    let options = &request.options;
    if options.get(Key::RankMap).is_some() {
        return Ok(false);
    }
    if request.dialect().is_open_mpi()
        || OWN_OPTIONS.iter().any(|&key| options.get(key).is_some())
        || options.flag(Key::ThreadsAsCpus)?
        || options.switch(Key::Oversubscribe)? == Some(false)
    {
        return Ok(true);
    }
    // A value that neither launcher knows gets Hydra's complaint.
    let mut trial = Policy::default();
    let map_by = options.text(Key::MapBy)?.filter(|text| text.parse::<Objects>().is_err());
    let bind_to = options.text(Key::BindTo)?.filter(|text| text.parse::<BindTo>().is_err());
    let is_its_own = |text: &str| text.contains('=') || text.starts_with("ppr:");
    Ok(HostMapping::of(request)? == HostMapping::Absent
        && map_by.is_some_and(|text| is_its_own(&text) || trial.read_map_by(&text).is_ok())
        || bind_to.is_some_and(|text| trial.read_bind_to(&text).is_ok()))
}

fn rank_by(text: &str) -> Result<RankBy, String> {
    let text = text.to_ascii_lowercase();
    Ok(match text.split_once(':').unwrap_or((&text, "")) {
        ("slot", _) => RankBy::Slot,
        ("node", _) => RankBy::Node,
        ("fill", "") => RankBy::Fill(None),
        ("span", "") => RankBy::Span(None),
        (name, "") => RankBy::Object(level(name)?),
        (name, "fill") => RankBy::Fill(Some(level(name)?)),
        (name, "span") => RankBy::Span(Some(level(name)?)),
        (_, other) => return Err(format!("unknown qualifier '{other}'; there are span and fill")),
    })
}

fn cpu_set(text: &str) -> Result<IdSet, String> {
    ids(text).ok_or_else(|| format!("'{text}' is not a list of CPUs, such as 0,2-3"))
}

fn level(name: &str) -> Result<Level, String> {
    const LEVELS: [(&str, Level); 11] = [
        ("core", Level::Core),
        ("hwthread", Level::Thread),
        ("socket", Level::Socket),
        ("skt", Level::Socket),
        ("package", Level::Socket),
        ("numa", Level::Numa),
        ("l1cache", Level::Cache(1)),
        ("l2cache", Level::Cache(2)),
        ("l3cache", Level::Cache(3)),
        ("node", Level::Machine),
        ("board", Level::Machine),
    ];
    let found = LEVELS.iter().find(|(own, _)| abbreviates(&name.to_ascii_lowercase(), own));
    found.map(|&(_, level)| level).ok_or_else(|| {
        format!("unknown kind of object '{name}'; use node, socket, numa, l1cache to l3cache, core or hwthread")
    })
}

fn abbreviates(word: &str, full: &str) -> bool {
    word.len() >= 2 && full.starts_with(word)
}
