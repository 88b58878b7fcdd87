//! IP addresses, as hosts and proxies write them, and sets of networks.

use core::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::IpNet;

use crate::prelude::*;

/// The well-known NAT64 prefix, 64:ff9b::/96.
const NAT64: u128 = 0x0064_ff9b << 96;

/// Gives IPv4-mapped and NAT64 addresses as the IPv4 address that they stand for.
pub fn canonical(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.to_bits() >> 32 == NAT64 >> 32 => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// Reads `ip`, `ip:port`, `[ipv6]` or `[ipv6]:port`.
pub fn parse(text: &[u8]) -> Option<(IpAddr, Option<u16>)> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    if let Ok(socket) = text.parse::<SocketAddr>() {
        return Some((canonical(socket.ip()), Some(socket.port())));
    }
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    Some((canonical(bare.parse().ok()?), None))
}

/// Whether a peer at this address is likely to be part of the operator's own network.
pub fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => {
            let is_shared_address_space = v4.to_bits() >> 22 == 0x6440_0000 >> 22;
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || is_shared_address_space
        }
        IpAddr::V6(v6) => v6.is_loopback() || v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

/// How many leading bits of an address name one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefixes {
    pub ipv4: u8,
    pub ipv6: u8,
}

impl Default for Prefixes {
    fn default() -> Prefixes {
        Prefixes { ipv4: 32, ipv6: 64 }
    }
}

impl Prefixes {
    pub fn group(self, address: IpAddr) -> IpNet {
        let length = if address.is_ipv4() { self.ipv4 } else { self.ipv6 };
        IpNet::new(address, length).map_or(address.into(), |network| network.trunc())
    }
}

/// A set of networks, searched in logarithmic time.
#[derive(Clone, Debug, Default)]
pub struct Networks {
    /// Sorted, and none lies inside another.
    disjoint: Vec<IpNet>,
}

impl Networks {
    pub fn new(mut networks: Vec<IpNet>) -> Networks {
        // This order puts a network right before the ones inside it.
        networks.sort_unstable();
        networks.dedup_by(|later, earlier| earlier.contains(&*later));
        Networks { disjoint: networks }
    }

    pub fn as_slice(&self) -> &[IpNet] {
        &self.disjoint
    }

    pub fn is_empty(&self) -> bool {
        self.disjoint.is_empty()
    }

    /// Whether an address, or a whole network, lies in the set.
    pub fn contains(&self, inner: impl Into<IpNet>) -> bool {
        let inner = inner.into();
        let after = self.disjoint.partition_point(|network| network.addr() <= inner.addr());
        let candidate = after.checked_sub(1).and_then(|index| self.disjoint.get(index));
        candidate.is_some_and(|network| network.contains(&inner))
    }
}
