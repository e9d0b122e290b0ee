//! This machine: which names mean it, and its hardware.
//!
//! Asking DNS about every host would stall a start for seconds when the resolver is slow. So names
//! are compared as text and looked for in `/etc/hosts`, and DNS hears only of a longer form of our own
//! name. Any other alias is reached as a remote host, which is slower but right.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs};

use nix::ifaddrs::getifaddrs;
use rankrun_protocol::binding::Shape;
use rankrun_proxy::bind;
use rankrun_proxy::sys::etc_hosts;

use crate::options::{Error, Request};

/// Debian gives the host's own names this address, which no interface lists.
const DEBIAN_LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1));

#[derive(Debug)]
pub struct Machine {
    pub name: String,
    addresses: OnceCell<Vec<IpAddr>>,
    aliases: OnceCell<HashSet<String>>,
}

impl Machine {
    pub fn this() -> Self {
        let name = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
        let name = name.filter(|name| !name.is_empty()).unwrap_or_else(|| "localhost".to_owned());
        Self { name, addresses: OnceCell::new(), aliases: OnceCell::new() }
    }

    pub fn is_called(&self, name: &str) -> bool {
        let short = first_label(&self.name);
        if [&self.name, short, "localhost"].iter().any(|own| own.eq_ignore_ascii_case(name)) {
            return true;
        }
        if let Ok(address) = name.parse() {
            return self.addresses().contains(&address);
        }
        let resolves_here = || {
            let mut found = (name, 0).to_socket_addrs().into_iter().flatten();
            found.any(|found| found.ip().is_loopback() || self.addresses().contains(&found.ip()))
        };
        self.aliases().contains(&name.to_ascii_lowercase())
            || first_label(name).eq_ignore_ascii_case(short) && resolves_here()
    }

    fn addresses(&self) -> &[IpAddr] {
        self.addresses.get_or_init(|| {
            let addresses = getifaddrs().into_iter().flatten().filter_map(|interface| interface.address);
            let ips = addresses.filter_map(|address| {
                let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
                v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
            });
            ips.chain([DEBIAN_LOOPBACK]).collect()
        })
    }

    fn aliases(&self) -> &HashSet<String> {
        self.aliases.get_or_init(|| etc_hosts::names_of(|address| self.addresses().contains(&address)))
    }
}

/// What a job may use of this machine, or of the one that hwloc's variables describe.
pub fn shape(request: &Request) -> Result<Shape, Error> {
    let variables = request.environment.iter().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"HWLOC_"));
    let variables: Vec<_> = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    bind::shape(&variables).map_err(|error| Error::Impossible(error.to_string()))
}

pub fn has_interface(name: &str) -> bool {
    nix::net::if_::if_nametoindex(name).is_ok()
}

fn first_label(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_knows_its_names_and_addresses() {
        let addresses = vec!["10.0.0.1".parse().unwrap()];
        let aliases = HashSet::from(["login-ib", "head"].map(String::from)).into();
        let machine = Machine { name: "login.cluster".into(), addresses: addresses.into(), aliases };
        for name in ["login.cluster", "LOGIN", "localhost", "10.0.0.1", "Login-ib", "head"] {
            assert!(machine.is_called(name), "{name}");
        }
        for name in ["n2", "10.0.0.2", "login2"] {
            assert!(!machine.is_called(name), "{name}");
        }
        assert_eq!(["127.0.1.1", "127.0.0.2"].map(|name| Machine::this().is_called(name)), [true, false]);
    }
}
