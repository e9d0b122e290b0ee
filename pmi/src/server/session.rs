//! Serves one client's requests, in order, until one has to wait.

use super::client::{Client, Wait};
use super::fault::{Fault, FaultKind, MAX_STORED_BY_RANK, MAX_STORED_BY_WORLD};
use super::world::{Waiter, World};
use super::{ClientId, Event, Shared, TopologyFile};
use crate::wire::{Header, MAX_LINE, Malformed, Message, Reply, Request, Version};
use crate::{Process, Rank, RankSet};

/// About what a put costs beyond its key and value.
const PUT_OVERHEAD: usize = 192;

pub(super) struct Session<'a> {
    pub id: ClientId,
    pub client: &'a mut Client,
    pub shared: &'a mut Shared,
}

/// Whether a request is dealt with, or must be served again after its wait.
enum Served {
    Yes,
    Later(Wait),
}

impl Session<'_> {
    pub fn serve(&mut self, bytes: &[u8]) {
        // Nearly every request arrives whole and finds nothing waiting before it. Those are served without a copy.
        let mut input = std::mem::take(&mut self.client.input);
        if input.is_empty() {
            let used = self.serve_from(bytes);
            input.extend_from_slice(&bytes[used..]);
        } else {
            input.extend_from_slice(bytes);
            input.drain(..self.serve_from(&input));
        }
        self.client.input = input;
    }

    /// Returns how many bytes of `input` were consumed.
    fn serve_from(&mut self, input: &[u8]) -> usize {
        let mut used = 0;
        while used < input.len() && !self.client.ended {
            match self.serve_first(&input[used..]) {
                Ok(Some(length)) => used += length,
                Ok(None) => return used,
                Err(fault) => self.fail(fault, &input[used..]),
            }
        }
        input.len()
    }

    fn serve_first(&mut self, input: &[u8]) -> Result<Option<usize>, FaultKind> {
        let Some(length) = self.client.decoder.frame(input)? else { return Ok(None) };
        let frame = &input[..length];
        // Another thread, or a signal handler, may abort while the rank waits.
        if (self.client.wait.is_some() || self.client.is_congested()) && !self.client.decoder.is_abort(frame) {
            return Ok(None);
        }
        let Message { request, header } = self.client.decoder.decode(frame)?;
        match self.dispatch(request, &header)? {
            Served::Yes => {
                self.shared.requests += 1;
                Ok(Some(length))
            }
            Served::Later(wait) => {
                self.client.wait = Some(wait);
                Ok(None)
            }
        }
    }

    fn fail(&mut self, kind: FaultKind, input: &[u8]) {
        self.client.ended = true;
        let (client, process) = (self.id, self.client.process());
        self.shared.events.push_back(Event::Fault { client, process, fault: Fault::new(kind, input) });
    }

    fn dispatch(&mut self, request: Request<'_>, header: &Header<'_>) -> Result<Served, FaultKind> {
        match request {
            Request::InitAck { id } | Request::FullInit { id: Some(id) } => self.identify(Rank(id))?,
            Request::Init { version } => return self.init(version, header).map(|()| Served::Yes),
            _ => {}
        }
        let process = self.client.process().ok_or(FaultKind::UnknownRank)?;
        match request {
            Request::Get { world, key } => return self.get(world, &key, header),
            Request::GetOnNode { key, wait } => return self.get_on_node(&key, wait, header),
            Request::Put { key, value } => self.put(&key, &value, header, |world| world.store.put(&key, &value))?,
            Request::PutOnNode { key, value } => {
                self.put(&key, &value, header, |world| {
                    world.attributes.insert(key.to_vec(), value.to_vec());
                })?;
                self.shared.attribute_put = true;
            }
            Request::Barrier => self.barrier(process, None, header)?,
            Request::GroupBarrier { members, tag } => self.barrier(process, Some((members, tag)), header)?,
            Request::Spawn(spawn) => self.ask(Event::Spawn { process, spawn }, header),
            Request::Name(request) => self.ask(Event::Name { process, request }, header),
            Request::Abort { code, message } => {
                self.client.ended = true;
                self.shared.events.push_back(Event::Abort { process, code, message });
            }
            Request::Finalize => {
                // A script may run another MPI program next.
                (self.client.owner, self.client.decoder.version) = (None, Version::One);
                Reply::ok(&mut self.client.output, header);
                self.shared.events.push_back(Event::Finalize { process });
            }
            Request::FullInit { .. } => {
                self.shared.events.push_back(Event::Init { process, pid: self.client.sender });
                self.describe(&request, process.rank, header)?;
            }
            _ => self.describe(&request, process.rank, header)?,
        }
        Ok(Served::Yes)
    }

    /// Answers the requests that change nothing.
    fn describe(&mut self, request: &Request<'_>, rank: Rank, header: &Header<'_>) -> Result<(), FaultKind> {
        let world = self.shared.world(self.client)?;
        let output = &mut self.client.output;
        let reply = match request {
            Request::InitAck { .. } => {
                Reply::bare(output, header);
                Reply::bare(output, &Header::line("set")).text("size", world.size);
                Reply::bare(output, &Header::line("set")).text("rank", rank);
                Reply::bare(output, &Header::line("set")).text("debug", 0)
            }
            Request::SingletonInit => Reply::bare(output, header)
                .text("versionok", "yes")
                .text("stdio", "no")
                .text("kvsname", &world.info.name),
            Request::FullInit { .. } => {
                let reply = Reply::ok(output, header).text("pmi-version", 2).text("pmi-subversion", 0);
                let reply = reply.text("rank", rank).text("size", world.size).text("appnum", world.app_number(rank));
                let reply = reply.text("debugged", "FALSE").text("pmiverbose", "FALSE");
                match &world.info.parent {
                    Some(parent) => reply.text("spawner-jobid", parent),
                    None => reply,
                }
            }
            // Hydra's numbers, from which old clients work out the size of their buffers.
            Request::Maxes => {
                Reply::ok(output, header).text("kvsname_max", 256).text("keylen_max", 64).text("vallen_max", 1024)
            }
            Request::AppNum => Reply::ok(output, header).text("appnum", world.app_number(rank)),
            Request::UniverseSize => {
                Reply::ok(output, header).text("size", world.info.universe_size.map_or(-1, i64::from))
            }
            Request::WorldName => {
                let field = if header.version == Version::One { "kvsname" } else { "jobid" };
                Reply::ok(output, header).text(field, &world.info.name)
            }
            Request::Connect => Reply::ok(output, header).text("kvscopy", "FALSE"),
            Request::Disconnect => Reply::ok(output, header),
            Request::Unsupported => {
                Reply::failed(output, header, "not_supported");
                return Ok(());
            }
            _ => return Ok(()),
        };
        reply.end();
        Ok(())
    }

    fn identify(&mut self, rank: Rank) -> Result<(), FaultKind> {
        if self.client.rank.is_none() && self.shared.world(self.client)?.local.contains(rank) {
            self.client.rank = Some(rank);
        }
        Ok(())
    }

    fn init(&mut self, version: u32, header: &Header<'_>) -> Result<(), FaultKind> {
        let client = &mut *self.client;
        // The same process may send `init` again, when it initialises MPI a second time.
        if client.owner.is_some_and(|owner| Some(owner) != client.sender) {
            return Err(FaultKind::SecondProcess);
        }
        client.owner = client.sender;
        match version {
            1 => {
                let process = client.process().ok_or(FaultKind::UnknownRank)?;
                Reply::ok(&mut client.output, header).text("pmi_version", 1).text("pmi_subversion", 2);
                self.shared.events.push_back(Event::Init { process, pid: client.sender });
            }
            2 => {
                Reply::ok(&mut client.output, header).text("pmi_version", 2).text("pmi_subversion", 0);
                client.decoder.version = Version::Two;
            }
            _ => Reply::failed(&mut client.output, header, "unknown_version"),
        }
        Ok(())
    }

    fn get(&mut self, name: &[u8], key: &[u8], header: &Header<'_>) -> Result<Served, FaultKind> {
        let Shared { worlds, events, topology_file, fetching, .. } = &mut *self.shared;
        let is_named = |world: &&World| name.is_empty() || name == world.info.name.as_bytes();
        let world = worlds.get(&self.client.world).filter(is_named).or_else(|| worlds.values().find(is_named));
        let value = match (world, &*topology_file) {
            (None, _) => None,
            (_, TopologyFile::Known(path)) if key == b"PMI_hwloc_xmlfile" => path.as_deref(),
            _ if key == b"PMI_hwloc_xmlfile" => {
                if let TopologyFile::Unasked = std::mem::replace(topology_file, TopologyFile::Asked) {
                    events.push_back(Event::WantsTopologyFile);
                }
                return Ok(Served::Later(Wait::TopologyFile));
            }
            (Some(world), _) => {
                match world
                    .builtin_value(key)
                    .map_or_else(|| world.store.get(key), |value| Ok(value.map(str::as_bytes)))
                {
                    Ok(value) => value,
                    Err(missing) => {
                        if fetching.insert(missing) {
                            events.push_back(Event::Fetch { table: missing.table, block: missing.block });
                        }
                        return Ok(Served::Later(Wait::Block(missing)));
                    }
                }
            }
        };
        Reply::value(&mut self.client.output, header, value);
        Ok(Served::Yes)
    }

    fn get_on_node(&mut self, key: &[u8], wait: bool, header: &Header<'_>) -> Result<Served, FaultKind> {
        let value = self.shared.world(self.client)?.attributes.get(key);
        if value.is_none() && wait {
            return Ok(Served::Later(Wait::NodeAttribute));
        }
        Reply::value(&mut self.client.output, header, value.map(Vec::as_slice));
        Ok(Served::Yes)
    }

    fn put(
        &mut self,
        key: &[u8],
        value: &[u8],
        header: &Header<'_>,
        keep: impl FnOnce(&mut World),
    ) -> Result<(), FaultKind> {
        if value.len() > MAX_LINE {
            Reply::failed(&mut self.client.output, header, "value_too_long");
            return Ok(());
        }
        let world = self.shared.world(self.client)?;
        let cost = key.len() + value.len() + PUT_OVERHEAD;
        self.client.stored += cost;
        world.stored += cost;
        if self.client.stored > MAX_STORED_BY_RANK || world.stored > MAX_STORED_BY_WORLD {
            return Err(FaultKind::Flood);
        }
        keep(world);
        Reply::ok(&mut self.client.output, header);
        Ok(())
    }

    fn barrier(&mut self, process: Process, group: Option<(&str, u32)>, header: &Header<'_>) -> Result<(), FaultKind> {
        let world = self.shared.worlds.get_mut(&process.world).ok_or(FaultKind::UnknownRank)?;
        let members = match group {
            None | Some(("WORLD", _)) => world.ranks(),
            Some(("NODE", _)) => world.local.clone(),
            Some((list, _)) => {
                let members = list.parse().ok().filter(|members: &RankSet| members.is_subset(&world.ranks()));
                members.ok_or(Malformed::Field("group"))?
            }
        };
        let tag = group.map(|(members, tag)| format!("{members}:{tag}")).unwrap_or_default();
        let waiter =
            Waiter { client: self.id, rank: process.rank, header: header.to_owned(), tag: group.map(|group| group.1) };
        world.enter(members, tag, waiter, &mut self.shared.events)?;
        if group.is_none() {
            self.client.wait = Some(Wait::Barrier);
        }
        Ok(())
    }

    fn ask(&mut self, event: Event, header: &Header<'_>) {
        self.shared.events.push_back(event);
        self.client.wait = Some(Wait::Answer(header.to_owned()));
    }
}

impl Shared {
    fn world(&mut self, client: &Client) -> Result<&mut World, FaultKind> {
        self.worlds.get_mut(&client.world).ok_or(FaultKind::UnknownRank)
    }
}
