//! Open MPI's rank files, whose lines are `rank 3=node1 slot=1:0-2`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rankrun_protocol::binding::{Level, LogicalCpus, ids};

use crate::options::{Error, TextFile};
use crate::plan::slots::{Entry, SlotList, tighten};

pub struct RankFile {
    path: PathBuf,
    ranks: BTreeMap<u32, Line>,
}

pub struct Line {
    number: usize,
    pub host: Entry,
    pub cpus: Vec<LogicalCpus>,
}

impl RankFile {
    /// `+n2` names one of `hosts`. A number without a socket counts objects of the level `cpu`.
    pub fn read(path: &Path, hosts: &[&Entry], cpu: Level) -> Result<Self, Error> {
        let file = TextFile::read("rank file", path)?;
        let mut ranks = BTreeMap::new();
        for (number, text) in file.text_lines() {
            let (rank, line) =
                parse(number, &tighten(&text), hosts, cpu).map_err(|problem| file.error(number, problem))?;
            if let Some(earlier) = ranks.insert(rank, line) {
                return Err(file.error(number, format!("rank {rank} is already placed in line {}", earlier.number)));
            }
        }
        Ok(Self { path: path.to_owned(), ranks })
    }

    pub fn rank_count(&self) -> u32 {
        self.ranks.len().max(1) as u32
    }

    pub fn line(&self, rank: u32) -> Result<&Line, Error> {
        let missing =
            || Error::Impossible(format!("the rank file {} has no line for rank {rank}", self.path.display()));
        self.ranks.get(&rank).ok_or_else(missing)
    }
}

fn parse(number: usize, text: &str, hosts: &[&Entry], cpu: Level) -> Result<(u32, Line), String> {
    const FORM: &str = "a line is rank N=HOST slot=CPUS";
    let mut words = text.split_whitespace();
    let (Some(keyword), Some(placement)) = (words.next(), words.next()) else { return Err(FORM.into()) };
    let (rank, host) = placement.split_once('=').filter(|_| keyword.eq_ignore_ascii_case("rank")).ok_or(FORM)?;
    let rank = rank.parse().map_err(|_| format!("{rank:?} is not the number of a rank"))?;
    let rest: String = words.collect::<Vec<_>>().join(" ").replace(", ", ",").replace("; ", ";");
    let cpus = match rest.to_ascii_lowercase().split_once('=') {
        Some(("slot" | "slots", list)) => slot_list(list, cpu)
            .ok_or_else(|| format!("{list:?} is not a list of cores, such as 0,2-3 or SOCKET:0-3"))?,
        _ => return Err(FORM.into()),
    };
    let host = match SlotList::parse(host).map_err(|error| error.to_string())?.0.as_slice() {
        [entry] => entry.relative_to(hosts)?,
        _ => return Err(format!("{host:?} is not one host")),
    };
    Ok((rank, Line { number, host, cpus }))
}

/// Reads `2,5-6`, `1:0-2`, `0:*` and `0:1;1:2`. A socket holds for the items that follow it.
fn slot_list(text: &str, cpu: Level) -> Option<Vec<LogicalCpus>> {
    let mut list = Vec::new();
    for group in text.split(';') {
        let mut socket = None;
        for mut item in group.split(',') {
            if let Some((number, cores)) = item.split_once(':') {
                (socket, item) = (Some(number.parse().ok()?), cores);
            }
            let indices = if item == "*" { None } else { Some(ids(item)?) };
            list.push(LogicalCpus { socket, level: if socket.is_some() { Level::Core } else { cpu }, indices });
        }
    }
    Some(list)
}
