//! Asks hosts for their cores and sockets before a job whose placement depends on them.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rankrun_protocol::binding::Shape;
use rankrun_protocol::doctor::Request;

use super::survey;
use crate::options::Error;
use crate::plan::Hosts;

pub fn survey_hardware(hosts: &Hosts) -> Result<Vec<Shape>, Error> {
    let failed = |error: std::io::Error| Error::Impossible(format!("cannot ask the hosts for their hardware: {error}"));
    // The survey raises this limit, and the ranks are to inherit the user's.
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).map_err(|errno| failed(errno.into()))?;
    let visits = survey::visit(hosts, &Request::default(), None).map_err(failed)?;
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).map_err(|errno| failed(errno.into()))?;
    let shapes = visits.into_iter().zip(&hosts.nodes).map(|(visit, node)| match visit.facts {
        Ok(facts) => Ok(facts.shape),
        Err(problem) => Err(Error::Unreachable { host: node.host.name.clone(), problem }),
    });
    shapes.collect()
}
